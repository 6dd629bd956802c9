//! A study file, read and checked before anything runs.

use std::ops::Range;
use std::path::{Path, PathBuf};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rekindle_engine::{EngineConfig, TierSize};
use rekindle_kvcache::{Foresight, Policies};
use serde::{Deserialize, Serialize};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Metric;
use super::cost::CostModel;
use crate::LabError;
use crate::error::require;
use crate::input::{TextFile, Whole};
use crate::trace::Trace;
use crate::workload::{Agents, MultiRound, Replay, Workload};

const FORMAT_VERSION: u32 = 1;
const MAX_SEEDS: usize = 10_000;

/// What plays a study.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// The scheduler and the cache, with a cost model in place of the device
    Virtual,
    /// The whole server
    Live,
}

/// Flags that replace what a study file says.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Overrides {
    /// Play the study this way, whatever the file says
    #[arg(long, value_enum)]
    pub mode: Option<Mode>,
    /// Run this many seeds
    #[arg(long, value_name = "N", value_parser = crate::flags::count(1, MAX_SEEDS))]
    pub seeds: Option<usize>,
    /// Use this model
    #[arg(long)]
    pub model: Option<String>,
    /// Use this device: auto, cpu, cuda or cuda:N
    #[arg(long)]
    pub device: Option<String>,
    /// Fit the cost model to this output of `bench speed --json`
    #[arg(long, value_name = "FILE.json")]
    pub calibration: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    format_version: Option<Spanned<u32>>,
    title: Option<String>,
    mode: Spanned<Mode>,
    seeds: Spanned<usize>,
    #[serde(default)]
    first_seed: u32,
    baseline: Option<Spanned<String>>,
    #[serde(default)]
    metric: Metric,
    #[serde(default)]
    oracle: bool,
    engine: Spanned<EngineSettings>,
    cost: Option<Spanned<CostModel>>,
    agents: Option<Spanned<Agents>>,
    multi_round: Option<Spanned<MultiRound>>,
    trace: Option<Spanned<TraceSettings>>,
    policy: Spanned<Vec<Spanned<WrittenPolicy>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenPolicy {
    label: Option<String>,
    eviction: Option<Spanned<String>>,
    host_eviction: Option<Spanned<String>>,
    prefetch: Option<Spanned<String>>,
}

/// Nothing that sizes the cache or a step is left to the machine, so both modes and all machines run one setting.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct EngineSettings {
    pub model: String,
    pub device_blocks: usize,
    pub host_blocks: usize,
    pub max_num_batched_tokens: usize,
    block_size: Option<usize>,
    max_num_seqs: Option<usize>,
    kv_cache_dtype: Option<String>,
    quantization: Option<String>,
    device: Option<String>,
    threads: Option<usize>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TraceSettings {
    /// From the study file's folder.
    path: PathBuf,
    sample: Option<usize>,
    requests: Option<usize>,
    shrink: Option<usize>,
    speedup: Option<f64>,
}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Traffic {
    Agents(Agents),
    MultiRound(MultiRound),
    Trace(TraceSettings),
}

/// One contestant: a policy for each decision.
#[derive(Debug, Clone, Serialize)]
pub(super) struct Policy {
    pub label: String,
    pub eviction: String,
    pub host_eviction: String,
    pub prefetch: String,
}

/// A study that is ready to run. It serializes as its settings.
#[derive(Debug, Serialize)]
pub struct Study {
    pub(super) file: String,
    pub(super) title: String,
    pub(super) mode: Mode,
    pub(super) seeds: Vec<u64>,
    pub(super) baseline: String,
    pub(super) metric: Metric,
    pub(super) oracle: bool,
    pub(super) engine: EngineSettings,
    pub(super) cost: Option<CostModel>,
    #[serde(flatten)]
    pub(super) traffic: Traffic,
    pub(super) policies: Vec<Policy>,
    /// The workload, if seeds only shift its arrivals.
    #[serde(skip)]
    pub(super) fixed: Option<Workload>,
}

impl Study {
    /// Reads a study whose policies are among `policies`.
    pub fn read(path: &Path, overrides: &Overrides, policies: &Policies) -> Result<Self, LabError> {
        let mut file = TextFile::read(path)?;
        let written = parse(&mut file)?;
        let at = |span: Range<usize>| {
            let file = &file;
            move |error: LabError| file.error_at(span.start, error)
        };
        if let Some(version) = &written.format_version {
            let message = format!("this version of rekindle reads format_version {FORMAT_VERSION}");
            require(*version.get_ref() == FORMAT_VERSION, message).map_err(at(version.span()))?;
        }
        let seeds = overrides.seeds.unwrap_or(*written.seeds.get_ref());
        let message = format!("seeds is how many to run, from 1 to {MAX_SEEDS}");
        require((1..=MAX_SEEDS).contains(&seeds), message).map_err(at(written.seeds.span()))?;

        let mode = overrides.mode.unwrap_or(*written.mode.get_ref());
        let contestants = written.policies(&file, mode, policies)?;
        let (traffic, traffic_span) = written.traffic(&file)?;
        let mut engine = written.engine.get_ref().clone();
        engine.model = overrides.model.clone().unwrap_or(engine.model);
        engine.device = overrides.device.clone().or(engine.device);
        engine.config().map_err(at(written.engine.span()))?;
        let study = Self {
            file: path.display().to_string(),
            title: written.title.clone().unwrap_or_else(|| path.file_stem().unwrap_or_default().display().to_string()),
            mode,
            seeds: (u64::from(written.first_seed)..).take(seeds).collect(),
            baseline: written.baseline(&file, &contestants)?,
            metric: written.metric,
            oracle: written.oracle && mode == Mode::Virtual,
            engine,
            cost: if mode == Mode::Virtual { Some(written.cost(&file, overrides)?) } else { None },
            fixed: traffic.fixed_workload(path).map_err(at(traffic_span.clone()))?,
            traffic,
            policies: contestants,
        };
        let context = study.longest_context().map_err(at(traffic_span))?;
        let blocks = context.div_ceil(study.engine.config()?.block_size);
        let message = format!("the longest request has {context} tokens, so device_blocks must be at least {blocks}");
        require(blocks <= study.engine.device_blocks, message).map_err(at(written.engine.span()))?;
        Ok(study)
    }

    /// A workload that has no randomness of its own gets a delay for each conversation, of up to the mean time between
    /// two. Otherwise every seed would be the same run, and any difference would seem certain.
    pub(super) fn workload(&self, seed: u64) -> Result<Workload, LabError> {
        if let Traffic::Agents(agents) = &self.traffic {
            return agents.workload(seed);
        }
        let (mut workload, mut random) = (self.fixed.clone().unwrap_or_default(), ChaCha8Rng::seed_from_u64(seed));
        let conversations = &mut workload.conversations;
        let last = conversations.last().map(|last| last.arrival).unwrap_or_default();
        let spacing = last / conversations.len().max(1) as u32;
        for conversation in conversations.iter_mut() {
            conversation.arrival = conversation.arrival.saturating_add(spacing.mul_f64(random.random()));
        }
        conversations.sort_by_key(|conversation| conversation.arrival);
        Ok(workload)
    }

    pub(super) fn longest_context(&self) -> Result<usize, LabError> {
        self.seeds.iter().try_fold(0, |longest, &seed| Ok(self.workload(seed)?.longest_context().max(longest)))
    }
}

impl Written {
    /// A live study leaves out those that must know the future.
    fn policies(&self, file: &TextFile, mode: Mode, known: &Policies) -> Result<Vec<Policy>, LabError> {
        let mut policies: Vec<Policy> = Vec::new();
        for written in self.policy.get_ref() {
            let policy = written.get_ref().checked(file, known)?;
            if policies.iter().any(|other| other.label == policy.label) {
                let message = format!("two policies are called {:?}; give each its own label", policy.label);
                return Err(file.error_at(written.span().start, message));
            } else if mode == Mode::Live && policy.needs_foresight() {
                tracing::warn!("leaving out {:?}, because a live engine cannot know the future", policy.label);
            } else {
                policies.push(policy);
            }
        }
        if policies.is_empty() {
            return Err(file.error_at(self.policy.span().start, "there is no [[policy]] that can run"));
        }
        Ok(policies)
    }

    fn baseline(&self, file: &TextFile, policies: &[Policy]) -> Result<String, LabError> {
        let labels: Vec<_> = policies.iter().map(|policy| policy.label.as_str()).collect();
        let Some(baseline) = &self.baseline else { return Ok(labels[0].to_owned()) };
        super::results::check_baseline(baseline.get_ref(), &labels)
            .map_err(|error| file.error_at(baseline.span().start, error))?;
        Ok(baseline.get_ref().clone())
    }

    fn traffic(&self, file: &TextFile) -> Result<(Traffic, Range<usize>), LabError> {
        let agents = self.agents.iter().map(|table| (Traffic::Agents(table.get_ref().clone()), table.span()));
        let rounds = self.multi_round.iter().map(|table| (Traffic::MultiRound(table.get_ref().clone()), table.span()));
        let trace = self.trace.iter().map(|table| (Traffic::Trace(table.get_ref().clone()), table.span()));
        let mut tables = agents.chain(rounds).chain(trace);
        match (tables.next(), tables.next()) {
            (Some(only), None) => Ok(only),
            (_, second) => {
                let offset = second.map_or(0, |(_, span)| span.start);
                Err(file.error_at(offset, "a study has exactly one of [agents], [multi_round] and [trace]"))
            }
        }
    }

    fn cost(&self, file: &TextFile, overrides: &Overrides) -> Result<CostModel, LabError> {
        match (&overrides.calibration, &self.cost) {
            (Some(path), _) => CostModel::calibrated(path),
            (None, Some(cost)) => cost.get_ref().checked().map_err(|error| file.error_at(cost.span().start, error)),
            (None, None) => {
                Err(file.error_at(self.mode.span().start, "virtual time needs a [cost] table, or --calibration"))
            }
        }
    }
}

impl WrittenPolicy {
    fn checked(&self, file: &TextFile, known: &Policies) -> Result<Policy, LabError> {
        for name in self.eviction.iter().chain(&self.host_eviction).filter(|name| name.get_ref() != Foresight::POLICY) {
            known.eviction(name.get_ref(), 1).map_err(|error| file.error_at(name.span().start, error))?;
        }
        if let Some(name) = &self.prefetch {
            known.prefetch(name.get_ref()).map_err(|error| file.error_at(name.span().start, error))?;
        }
        let names = [&self.eviction, &self.host_eviction, &self.prefetch]
            .map(|name| name.as_ref().map(|name| name.get_ref().as_str()));
        let given: Vec<_> = names.into_iter().flatten().collect();
        let (default, [eviction, host_eviction, prefetch]) = (Policy::default(), names);
        Ok(Policy {
            label: self.label.clone().unwrap_or(if given.is_empty() { default.label } else { given.join("+") }),
            eviction: eviction.map_or(default.eviction, str::to_owned),
            host_eviction: host_eviction.map_or(default.host_eviction, str::to_owned),
            prefetch: prefetch.map_or(default.prefetch, str::to_owned),
        })
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self { label: "default".into(), eviction: "lru".into(), host_eviction: "lru".into(), prefetch: "none".into() }
    }
}

impl Policy {
    pub fn needs_foresight(&self) -> bool {
        self.eviction == Foresight::POLICY || self.host_eviction == Foresight::POLICY
    }
}

impl EngineSettings {
    pub fn config(&self) -> Result<EngineConfig, LabError> {
        let mut config = EngineConfig::new(&self.model);
        (config.device_tier, config.host_tier) =
            (TierSize::Blocks(self.device_blocks), TierSize::Blocks(self.host_blocks));
        config.max_num_batched_tokens = Some(self.max_num_batched_tokens);
        config.block_size = self.block_size.unwrap_or(config.block_size);
        config.max_num_seqs = self.max_num_seqs.unwrap_or(config.max_num_seqs);
        let dtype = self.kv_cache_dtype.as_deref().filter(|&name| name != "auto");
        config.kv_dtype = dtype.map(str::parse).transpose().map_err(LabError::own)?;
        config.backend.device = self.device.as_deref().unwrap_or("auto").parse().map_err(LabError::own)?;
        config.backend.quantization =
            self.quantization.as_deref().map(str::parse).transpose().map_err(LabError::own)?;
        config.backend.threads = self.threads;
        config.check().map_err(LabError::own)?;
        require(u32::try_from(self.device_blocks.max(self.host_blocks)).is_ok(), "a tier has fewer than 2^32 blocks")?;
        Ok(config)
    }
}

impl Traffic {
    fn fixed_workload(&self, study: &Path) -> Result<Option<Workload>, LabError> {
        match self {
            Self::Agents(_) => Ok(None),
            Self::MultiRound(rounds) => rounds.workload().map(Some),
            Self::Trace(TraceSettings { path, sample, requests, shrink, speedup }) => {
                let replay = Replay {
                    sample: sample.unwrap_or(1),
                    requests: *requests,
                    shrink: shrink.unwrap_or(1),
                    speedup: speedup.unwrap_or(1.0),
                };
                replay.workload(&Trace::read(&study.with_file_name("").join(path))?).map(Some)
            }
        }
    }
}

/// Whole numbers that are written as floats are first respelled in the file's text, which keeps its lines.
fn parse(file: &mut TextFile) -> Result<Written, LabError> {
    let located = |file: &TextFile, error: toml::de::Error| {
        file.error_at(error.span().map_or(0, |span| span.start), error.message())
    };
    let table = DeTable::parse(&file.text).map_err(|error| located(file, error))?;
    let mut floats: Vec<_> = table.get_ref().values().flat_map(whole_floats).collect();
    drop(table);
    floats.sort_by_key(|(span, _)| span.start);
    for (span, Whole(number)) in floats.into_iter().rev() {
        file.text.replace_range(span, &number.to_string());
    }
    toml::from_str(&file.text).map_err(|error| located(file, error))
}

fn whole_floats(value: &Spanned<DeValue<'_>>) -> Vec<(Range<usize>, Whole)> {
    match value.get_ref() {
        DeValue::Float(float) => float
            .as_str()
            .parse()
            .ok()
            .and_then(Whole::of_float)
            .map(|whole| (value.span(), whole))
            .into_iter()
            .collect(),
        DeValue::Array(values) => values.iter().flat_map(whole_floats).collect(),
        DeValue::Table(table) => table.values().flat_map(whole_floats).collect(),
        _ => Vec::new(),
    }
}
