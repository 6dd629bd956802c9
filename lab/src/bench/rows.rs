//! One row for each request, in LMBenchmark's CSV columns and a few more.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::LabError;
use crate::driver::Played;

/// Times are in seconds. What a failed request lacks, and what a server did not report, is empty.
#[derive(Debug, Clone, Serialize)]
pub(super) struct Row {
    prompt_tokens: usize,
    generation_tokens: Option<usize>,
    ttft: Option<f64>,
    generation_time: Option<f64>,
    user_id: usize,
    question_id: usize,
    launch_time: f64,
    finish_time: f64,
    cached_tokens: Option<usize>,
    device_cached_tokens: Option<usize>,
    host_cached_tokens: Option<usize>,
    reusable_tokens: usize,
    worker: usize,
    error: Option<String>,
}

/// The columns that an audit reads. Other tools write whole numbers as floats.
#[derive(Debug, Clone, Deserialize)]
pub(super) struct Sample {
    pub prompt_tokens: f64,
    pub ttft: Option<f64>,
    pub user_id: f64,
    pub question_id: f64,
    pub cached_tokens: Option<f64>,
    pub reusable_tokens: Option<f64>,
}

pub(super) fn rows(played: &Played) -> Vec<Row> {
    let epoch = played.started.duration_since(UNIX_EPOCH).unwrap_or(Duration::ZERO);
    let rows = played.records.iter().map(|record| {
        let answer = record.answer.as_ref().ok();
        let cached = answer.map(|answer| answer.cached).unwrap_or_default();
        Row {
            prompt_tokens: record.prompt_tokens,
            generation_tokens: answer.map(|answer| answer.tokens),
            ttft: answer.map(|answer| answer.ttft.as_secs_f64()),
            generation_time: answer.map(|answer| answer.generation_time().as_secs_f64()),
            user_id: record.conversation + 1,
            question_id: record.turn + 1,
            launch_time: (epoch + record.sent).as_secs_f64(),
            finish_time: (epoch + record.ended).as_secs_f64(),
            cached_tokens: cached.total,
            device_cached_tokens: cached.device,
            host_cached_tokens: cached.host,
            reusable_tokens: record.reusable_tokens,
            worker: record.worker,
            // The word in front keeps a spreadsheet from taking a server's message for a formula.
            error: record.answer.as_ref().err().map(|error| format!("failed: {error}")),
        }
    });
    rows.collect()
}

impl From<&Row> for Sample {
    fn from(row: &Row) -> Self {
        Self {
            prompt_tokens: row.prompt_tokens as f64,
            ttft: row.ttft,
            user_id: row.user_id as f64,
            question_id: row.question_id as f64,
            cached_tokens: row.cached_tokens.map(|tokens| tokens as f64),
            reusable_tokens: Some(row.reusable_tokens as f64),
        }
    }
}

pub(super) fn write(path: &Path, rows: &[Row]) -> Result<(), LabError> {
    let mut writer = csv::Writer::from_path(path).map_err(|error| LabError::file(path, error))?;
    rows.iter().try_for_each(|row| writer.serialize(row)).map_err(|error| LabError::file(path, error))?;
    writer.flush().map_err(|error| LabError::file(path, error))
}

pub(super) fn read(path: &Path) -> Result<Vec<Sample>, LabError> {
    let invalid = |error: csv::Error| LabError::file(path, error);
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_path(path).map_err(invalid)?;
    let header = reader.headers().map_err(invalid)?.clone();
    let mut needed = ["prompt_tokens", "ttft", "user_id", "question_id"].into_iter();
    if let Some(missing) = needed.find(|&name| !header.iter().any(|column| column == name)) {
        return Err(LabError::file(path, format!("line 1 has no column {missing}, so this is not a multi-round CSV")));
    }
    let samples = reader.records().map(|record| {
        let record = record.map_err(invalid)?;
        let sample: Sample = record.deserialize(Some(&header)).map_err(invalid)?;
        let mut numbers = [Some(sample.prompt_tokens), sample.ttft, sample.cached_tokens, sample.reusable_tokens]
            .into_iter()
            .flatten();
        if numbers.all(|number| number.is_finite() && number >= 0.0) {
            return Ok(sample);
        }
        let line = record.position().map_or(0, csv::Position::line);
        Err(LabError::file(path, format!("line {line} has a length or a time that is negative or not finite")))
    });
    samples.collect()
}
