//! `study.json`: a row for each policy and seed, and the statistics that follow from them.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::run::Run;
use super::statistics::{self, BOOTSTRAP_SAMPLES, Summary};
use super::{FORMAT_VERSION, Mode, Study, report};
use crate::LabError;
use crate::error::require;
use crate::input::{TextFile, Whole};

/// The figure of a run that decides whether a policy differs from the baseline.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Metric {
    #[default]
    P95TtftMs,
    P50TtftMs,
    P95LatencyMs,
    MaxP90TtftMs,
    PrefixHitRate,
    DeviceHitRate,
}

impl Metric {
    /// Its key in a row, and its name in a sentence.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::P95TtftMs => ("p95_ttft_ms", "p95 TTFT"),
            Self::P50TtftMs => ("p50_ttft_ms", "median TTFT"),
            Self::P95LatencyMs => ("p95_latency_ms", "p95 latency"),
            Self::MaxP90TtftMs => ("max_p90_ttft_ms", "the slowest worker's p90 TTFT"),
            Self::PrefixHitRate => ("prefix_hit_rate", "hit rate"),
            Self::DeviceHitRate => ("device_hit_rate", "device hit rate"),
        }
    }

    pub(super) fn key(self) -> &'static str {
        self.names().0
    }

    pub(super) fn name(self) -> &'static str {
        self.names().1
    }

    /// More of a rate is better, and less of a time.
    pub(super) fn is_rate(self) -> bool {
        matches!(self, Self::PrefixHitRate | Self::DeviceHitRate)
    }
}

/// One policy on one seed. Rows from elsewhere need only a label and a TTFT.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Row {
    pub label: String,
    pub p95_ttft_ms: f64,
    pub oracle_regret_ms: Option<f64>,
    #[serde(flatten)]
    pub figures: Map<String, Value>,
}

impl Row {
    pub fn new(label: &str, run: &Run, block_bytes: usize) -> Self {
        Self {
            label: label.to_owned(),
            p95_ttft_ms: run.p95_ttft_ms(),
            oracle_regret_ms: None,
            figures: run.figures(block_bytes),
        }
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        if name == Metric::P95TtftMs.key() { Some(self.p95_ttft_ms) } else { self.figures.get(name)?.as_f64() }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct SeedRun {
    pub seed: Option<Whole>,
    pub rows: Vec<Row>,
    pub oracle: Option<Oracle>,
}

/// The run of a seed that had the lowest TTFT, among the policies and the clairvoyant plans.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Oracle {
    pub label: String,
    metrics: Row,
}

impl SeedRun {
    /// The first `policies` rows are kept, each with its regret against the best of all.
    pub fn judged(seed: u64, mut rows: Vec<Row>, policies: usize) -> Self {
        let best = rows.iter().min_by(|a, b| a.p95_ttft_ms.total_cmp(&b.p95_ttft_ms)).cloned();
        rows.truncate(policies);
        for row in &mut rows {
            row.oracle_regret_ms = best.as_ref().map(|best| row.p95_ttft_ms - best.p95_ttft_ms);
        }
        Self {
            seed: Some(Whole(seed)),
            rows,
            oracle: best.map(|metrics| Oracle { label: metrics.label.clone(), metrics }),
        }
    }

    /// Whether all policies gave the same logits, if there are several and the rows tell.
    pub fn outputs_identical(&self) -> Option<bool> {
        let digests: Option<Vec<_>> = self.rows.iter().map(|row| row.figures.get("outputs_digest")).collect();
        digests.filter(|all| all.len() > 1).map(|digests| digests.windows(2).all(|pair| pair[0] == pair[1]))
    }
}

/// A study's results. It serializes as `study.json`.
#[derive(Debug, Default, Serialize)]
pub struct Results {
    format_version: u32,
    pub(super) study: String,
    /// Unknown for rows from elsewhere.
    pub(super) simulated: Option<bool>,
    pub(super) device: Option<String>,
    config: Value,
    pub(super) baseline: String,
    pub(super) metric: Metric,
    repetitions: usize,
    bootstrap_samples: usize,
    pub(super) conclusion: String,
    pub(super) outputs_identical: Option<bool>,
    pub(super) policies: Vec<Summary>,
    pub(super) seed_runs: Vec<SeedRun>,
    /// The seeds that an interrupt kept from ending.
    pub(super) unfinished_seeds: usize,
    /// The finished runs of the seed that it came in. No statistic counts them.
    interrupted_seed: Option<SeedRun>,
    #[serde(skip)]
    pub(super) facts: Vec<(&'static str, String)>,
    /// Each policy's run of the first seed.
    #[serde(skip)]
    pub(super) samples: Vec<Run>,
}

impl Results {
    fn new(seed_runs: Vec<SeedRun>, baseline: String, metric: Metric) -> Self {
        let position = seed_runs.first().and_then(|seed| seed.rows.iter().position(|row| row.label == baseline));
        let identical: Option<Vec<_>> = seed_runs.iter().map(SeedRun::outputs_identical).collect();
        Self {
            format_version: FORMAT_VERSION,
            repetitions: seed_runs.len(),
            bootstrap_samples: BOOTSTRAP_SAMPLES,
            outputs_identical: identical.and_then(|seeds| seeds.into_iter().reduce(|all, one| all && one)),
            policies: statistics::summarize(&seed_runs, position.unwrap_or(0), metric),
            seed_runs,
            baseline,
            metric,
            ..Self::default()
        }
    }

    pub(super) fn of_study(
        study: &Study,
        device: String,
        seed_runs: Vec<SeedRun>,
        interrupted_seed: Option<SeedRun>,
        samples: Vec<Run>,
    ) -> Self {
        let results = Self {
            study: study.title.clone(),
            simulated: Some(study.mode == Mode::Virtual),
            device: Some(device),
            config: serde_json::to_value(study).unwrap_or_default(),
            unfinished_seeds: study.seeds.len() - seed_runs.len(),
            interrupted_seed,
            facts: report::facts(study),
            samples,
            ..Self::new(seed_runs, study.baseline.clone(), study.metric)
        };
        results.concluded()
    }

    fn concluded(self) -> Self {
        Self { conclusion: report::verdict(&self).1, ..self }
    }
}

/// What is read of a `study.json`, ours or the published one.
#[derive(Deserialize)]
struct Saved {
    format_version: Option<Whole>,
    study: Option<String>,
    simulated: Option<bool>,
    device: Option<String>,
    #[serde(default)]
    config: Value,
    baseline: Option<String>,
    metric: Option<Metric>,
    #[serde(default)]
    policies: Vec<Value>,
    seed_runs: Vec<SeedRun>,
}

/// Recomputes a finished study's statistics.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Summarize {
    /// With --summarize: compare with the policy of this label [default: the file's]
    #[arg(long, value_name = "LABEL", requires = "summarize")]
    pub baseline: Option<String>,
    /// With --summarize: compare by this figure [default: the file's]
    #[arg(long, value_enum, requires = "summarize")]
    pub metric: Option<Metric>,
}

impl Summarize {
    /// Takes nothing from the file's own statistics but which policy was their baseline.
    pub fn run(&self, path: &Path) -> Result<Results, LabError> {
        self.summarize(path, TextFile::read(path)?.json()?).map_err(|error| LabError::file(path, error))
    }

    fn summarize(&self, path: &Path, mut saved: Saved) -> Result<Results, LabError> {
        let message = format!("this version of rekindle reads format_version {FORMAT_VERSION}");
        require(saved.format_version.is_none_or(|Whole(version)| version == u64::from(FORMAT_VERSION)), message)?;
        let metric = self.metric.or(saved.metric).unwrap_or_default();
        let labels = align(&mut saved.seed_runs, metric)?;
        // The published study names no baseline, but only the baseline has a delta of exactly zero.
        let unmoved = saved.policies.iter().find(|policy| policy["paired_delta_vs_top1_mean_ms"] == 0.0);
        let implied = unmoved.and_then(|policy| policy["label"].as_str()).unwrap_or(&labels[0]).to_owned();
        let baseline = self.baseline.clone().or(saved.baseline).unwrap_or(implied);
        check_baseline(&baseline, &labels.iter().map(String::as_str).collect::<Vec<_>>())?;
        let results = Results {
            study: saved.study.unwrap_or_else(|| path.display().to_string()),
            simulated: saved.simulated,
            device: saved.device,
            config: saved.config,
            facts: vec![("Rows from", path.display().to_string())],
            ..Results::new(saved.seed_runs, baseline, metric)
        };
        Ok(results.concluded())
    }
}

/// Puts each seed's rows in the first one's order, and gives the labels.
fn align(seeds: &mut [SeedRun], metric: Metric) -> Result<Vec<String>, LabError> {
    let labels: Vec<_> = seeds.iter().take(1).flat_map(|seed| &seed.rows).map(|row| row.label.clone()).collect();
    require(!labels.is_empty(), "seed_runs holds no finished seed")?;
    for (index, SeedRun { rows, .. }) in seeds.iter_mut().enumerate() {
        rows.sort_by_key(|row| labels.iter().position(|label| *label == row.label));
        let matched =
            rows.iter().map(|row| &row.label).eq(&labels) && rows.windows(2).all(|pair| pair[0].label != pair[1].label);
        require(matched, format!("seed_runs[{index}] must have one row for each of {labels:?}"))?;
        let key = metric.key();
        require(
            rows.iter().all(|row| row.get(key).is_some()),
            format!("a row of seed_runs[{index}] has no number {key}"),
        )?;
    }
    Ok(labels)
}

pub(super) fn check_baseline(baseline: &str, labels: &[&str]) -> Result<(), LabError> {
    require(labels.contains(&baseline), format!("the baseline {baseline:?} is none of the policies {labels:?}"))
}
