//! The engine's settings.

use std::path::PathBuf;

use rekindle_kernels::{BackendOptions, KvDtype};
use rekindle_kvcache::Policies;
use rekindle_models::ModelOptions;

use crate::error::require;
use crate::{Fault, KvEventsConfig, StartError};

/// Everything that an engine is started with. Start from [`EngineConfig::new`] and set the fields that differ.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EngineConfig {
    /// The model. Its seed also seeds the requests that bring none.
    pub model: ModelOptions,
    /// The device.
    pub backend: BackendOptions,
    /// The most tokens of a prompt and its answer together. By default, as many as the model and the pool allow.
    pub max_model_len: Option<usize>,
    /// Tokens in a block: one of [`EngineConfig::BLOCK_SIZES`].
    pub block_size: usize,
    /// The format in which KV is stored. By default, the back end's own.
    pub kv_dtype: Option<KvDtype>,
    /// Whether requests reuse each other's blocks. Without it there is no host tier.
    pub prefix_caching: bool,
    /// By default, what `gpu_memory_utilization` leaves on a GPU, and a fifth of available memory on the CPU.
    pub device_tier: TierSize,
    /// By default, a quarter of available memory. A size of 0 turns it off.
    pub host_tier: TierSize,
    /// The share of a GPU's memory for weights, buffers and the device tier together.
    pub gpu_memory_utilization: f64,
    /// The policies that the names below choose from.
    pub policies: Policies,
    /// The device tier's eviction policy.
    pub eviction_policy: String,
    /// The host tier's eviction policy.
    pub host_eviction_policy: String,
    /// What is restored from the host tier before a request needs it.
    pub prefetch_policy: String,
    /// A file to which every change in the cache's contents is appended, as JSON Lines.
    pub kv_event_log: Option<PathBuf>,
    /// Where those changes are published for a router, if they are.
    pub kv_events: Option<KvEventsConfig>,
    /// Checksums each block as it leaves the device and once it is back, and computes again any that has changed.
    pub verify_kv: bool,
    /// The most requests that run at once.
    pub max_num_seqs: usize,
    /// The most tokens in a step. The default depends on the device.
    pub max_num_batched_tokens: Option<usize>,
    /// The most requests that may be open at once, running or queued.
    pub max_open_requests: usize,
    /// A fault to cause on purpose, to see that a probe catches it.
    pub fault: Option<Fault>,
}

impl EngineConfig {
    /// The block sizes that the kernels take.
    pub const BLOCK_SIZES: [usize; 4] = [16, 32, 64, 128];

    /// The defaults for a hub id, a folder or `dummy:SHAPE`.
    pub fn new(model: impl Into<String>) -> Self {
        Self {
            model: ModelOptions::new(model),
            backend: BackendOptions::default(),
            max_model_len: None,
            block_size: 32,
            kv_dtype: None,
            prefix_caching: true,
            device_tier: TierSize::Auto,
            host_tier: TierSize::Auto,
            gpu_memory_utilization: 0.9,
            policies: Policies::default(),
            eviction_policy: "lru".into(),
            host_eviction_policy: "lru".into(),
            prefetch_policy: "none".into(),
            kv_event_log: None,
            kv_events: None,
            verify_kv: false,
            max_num_seqs: 256,
            max_num_batched_tokens: None,
            max_open_requests: 16_384,
            fault: None,
        }
    }

    /// Checks what can be checked before the model is downloaded. Starting an engine does this too.
    pub fn check(&self) -> Result<(), StartError> {
        let &Self { block_size, gpu_memory_utilization: utilization, .. } = self;
        require(Self::BLOCK_SIZES.contains(&block_size), || {
            format!("--block-size is {block_size}; it must be one of {:?}", Self::BLOCK_SIZES)
        })?;
        require(utilization > 0.0 && utilization <= 1.0, || {
            format!("--gpu-memory-utilization is {utilization}; it must be above 0 and at most 1")
        })?;
        for (flag, value, least) in [
            ("--max-model-len", self.max_model_len, 2),
            ("--max-num-seqs", Some(self.max_num_seqs), 1),
            ("--max-num-batched-tokens", self.max_num_batched_tokens, 1),
        ] {
            let range = least..=i32::MAX as usize;
            require(value.is_none_or(|value| range.contains(&value)), || {
                format!("{flag} must be between {least} and {}", range.end())
            })?;
        }
        for name in [&self.eviction_policy, &self.host_eviction_policy] {
            self.policies.eviction(name, 1)?;
        }
        self.policies.prefetch(&self.prefetch_policy)?;
        self.kv_events.iter().try_for_each(KvEventsConfig::check)
    }
}

/// The size of one tier of the KV cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum TierSize {
    /// Chosen from the memory that there is.
    Auto,
    /// This many usable blocks.
    Blocks(usize),
    /// As many whole blocks as fit in this many bytes.
    Bytes(u64),
}
