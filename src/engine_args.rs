//! The flags of every subcommand that starts an engine.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use rekindle_engine::{EngineConfig, Fault, KvEventsConfig, TierSize};
use rekindle_kernels::{BackendOptions, DeviceChoice, Quantization};
use rekindle_kvcache::Policies;
use rekindle_models::ModelOptions;

pub const DEFAULT_MODEL: &str = "Qwen/Qwen3-0.6B";

#[derive(Debug, Clone, Args)]
pub struct EngineArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    checking: CheckingArgs,
    #[command(flatten)]
    scheduling: SchedulingArgs,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Model")]
struct ModelArgs {
    /// A hub id, a folder, or dummy:SHAPE (tiny, qwen2.5-0.5b, qwen2.5-3b, qwen3-0.6b, qwen3-8b)
    #[arg(id = "MODEL", default_value = DEFAULT_MODEL)]
    name: String,
    /// A branch, tag or commit of the model on the hub
    #[arg(long)]
    revision: Option<String>,
    /// A hub id or folder whose tokenizer replaces the model's
    #[arg(long)]
    tokenizer: Option<String>,
    /// A Jinja chat template, or the path of one
    #[arg(long, value_name = "TEMPLATE")]
    chat_template: Option<String>,
    /// The most tokens of a prompt and its answer [default: what the model and the KV pool allow]
    #[arg(long, value_name = "TOKENS")]
    max_model_len: Option<usize>,
    /// Keys that replace those of config.json
    #[arg(long, value_name = "JSON")]
    hf_overrides: Option<String>,
    /// Where the weights come from
    #[arg(long, value_enum, default_value_t)]
    load_format: LoadFormat,
    /// The weights' format: auto, bfloat16, or float16 if the checkpoint has it
    #[arg(long)]
    dtype: Option<String>,
    /// Reduce the weights as they are loaded: int8
    #[arg(long, short, value_name = "FORMAT")]
    quantization: Option<Quantization>,
    /// Where the defaults for sampling come from
    #[arg(long, value_enum, default_value_t)]
    generation_config: GenerationConfig,
    /// Fixes random weights, and the sampling of requests that bring no seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, ValueEnum)]
enum LoadFormat {
    /// The model's safetensors files
    #[default]
    #[value(alias = "safetensors")]
    Auto,
    /// Seeded random numbers
    Dummy,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, ValueEnum)]
enum GenerationConfig {
    /// The model's generation_config.json
    #[default]
    Auto,
    /// Neutral values, as in vLLM
    Vllm,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Device")]
struct DeviceArgs {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// CPU threads that compute [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The share of VRAM for weights, buffers and the device tier [default: 0.9]
    #[arg(long, value_name = "SHARE")]
    gpu_memory_utilization: Option<f64>,
    /// Do not replay decode steps as CUDA graphs
    #[arg(long)]
    enforce_eager: bool,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "KV cache")]
struct CacheArgs {
    /// Tokens in a block: 16, 32, 64 or 128 [default: 32]
    #[arg(long, value_name = "TOKENS")]
    block_size: Option<usize>,
    /// auto, float32, float16 or bfloat16
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    kv_cache_dtype: String,
    /// Reuse the blocks of earlier requests (the default)
    #[arg(long, overrides_with = "no_enable_prefix_caching")]
    enable_prefix_caching: bool,
    /// Compute every prompt in full, and keep no host tier
    #[arg(long)]
    no_enable_prefix_caching: bool,
    /// The device tier's size, such as 500000000 or 2GiB [default: the VRAM that is left, or a fifth of memory]
    #[arg(long, value_name = "BYTES", conflicts_with = "num_gpu_blocks_override")]
    kv_cache_memory_bytes: Option<ByteSize>,
    /// The device tier's size in blocks, on the CPU too
    #[arg(long, value_name = "BLOCKS")]
    num_gpu_blocks_override: Option<usize>,
    /// The host tier's size; 0 turns it off [default: a quarter of memory]
    #[arg(long, value_name = "GIB", conflicts_with = "num_host_blocks")]
    kv_offloading_size: Option<f64>,
    /// The host tier's size in blocks; 0 turns it off
    #[arg(long, value_name = "BLOCKS")]
    num_host_blocks: Option<usize>,
    /// The device tier's eviction policy: lru, fifo, lfu, s3-fifo, arc or ember [default: lru]
    #[arg(long, value_name = "NAME")]
    eviction_policy: Option<String>,
    /// The host tier's eviction policy [default: lru]
    #[arg(long, value_name = "NAME")]
    host_eviction_policy: Option<String>,
    /// What is restored ahead of need: none, queued, decayed, multistep or utility [default: none]
    #[arg(long, value_name = "NAME")]
    prefetch_policy: Option<String>,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Checking and watching the cache")]
struct CheckingArgs {
    /// Checksum each block as it leaves the device and once it is back, and compute again any that has changed
    #[arg(long)]
    verify_kv: bool,
    /// Cause a fault on purpose: corrupt-restore, swapped-blocks, late-copy, failed-copy, slow-copy or engine-panic
    #[arg(long, value_name = "FAULT")]
    inject_fault: Option<Fault>,
    /// Append each change in the cache's contents to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    kv_event_log: Option<PathBuf>,
    /// Publish those changes over ZeroMQ, as vLLM does: {"enable_kv_cache_events": true, "endpoint": "tcp://127.0.0.1:5557"}
    #[arg(long, value_name = "JSON")]
    kv_events_config: Option<String>,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Scheduling")]
struct SchedulingArgs {
    /// The most requests that run at once [default: 256]
    #[arg(long, value_name = "N")]
    max_num_seqs: Option<usize>,
    /// The most tokens in a step [default: 2048 on a GPU; on the CPU 512, or 64 beside decoding requests]
    #[arg(long, value_name = "TOKENS")]
    max_num_batched_tokens: Option<usize>,
    /// vLLM's switch for what is always on here
    #[arg(long, hide = true)]
    enable_chunked_prefill: bool,
}

impl EngineArgs {
    pub fn config(&self, policies: &Policies) -> Result<EngineConfig> {
        let Self { model, device, cache, checking, scheduling } = self.clone();
        let mut config = EngineConfig::new(&model.name);
        config.policies = policies.clone();
        config.max_model_len = model.max_model_len;
        config.backend.quantization = model.quantization;
        model.apply(&mut config.model);
        config.gpu_memory_utilization = device.gpu_memory_utilization.unwrap_or(config.gpu_memory_utilization);
        device.apply(&mut config.backend);
        cache.apply(&mut config)?;
        checking.apply(&mut config)?;
        config.max_num_seqs = scheduling.max_num_seqs.unwrap_or(config.max_num_seqs);
        config.max_num_batched_tokens = scheduling.max_num_batched_tokens;
        Ok(config)
    }
}

impl ModelArgs {
    fn apply(self, options: &mut ModelOptions) {
        options.revision = self.revision;
        options.tokenizer = self.tokenizer;
        options.chat_template = self.chat_template;
        options.hf_overrides = self.hf_overrides;
        options.dtype = self.dtype;
        options.dummy_weights = self.load_format == LoadFormat::Dummy;
        options.use_generation_config = self.generation_config == GenerationConfig::Auto;
        options.seed = self.seed;
    }
}

impl DeviceArgs {
    fn apply(self, options: &mut BackendOptions) {
        options.device = self.device;
        options.threads = self.threads;
        options.enforce_eager = self.enforce_eager;
    }
}

impl CacheArgs {
    fn apply(self, config: &mut EngineConfig) -> Result<()> {
        config.block_size = self.block_size.unwrap_or(config.block_size);
        config.kv_dtype = (self.kv_cache_dtype != "auto").then(|| self.kv_cache_dtype.parse()).transpose()?;
        config.prefix_caching = !self.no_enable_prefix_caching;
        config.device_tier = tier_size(self.num_gpu_blocks_override, self.kv_cache_memory_bytes.map(|size| size.0));
        config.host_tier = tier_size(self.num_host_blocks, self.kv_offloading_size.map(gib_to_bytes).transpose()?);
        if let Some(name) = self.eviction_policy {
            config.eviction_policy = name;
        }
        if let Some(name) = self.host_eviction_policy {
            config.host_eviction_policy = name;
        }
        if let Some(name) = self.prefetch_policy {
            config.prefetch_policy = name;
        }
        Ok(())
    }
}

impl CheckingArgs {
    fn apply(self, config: &mut EngineConfig) -> Result<()> {
        config.verify_kv = self.verify_kv;
        config.fault = self.inject_fault;
        config.kv_event_log = self.kv_event_log;
        config.kv_events = self.kv_events_config.as_deref().map_or(Ok(None), KvEventsConfig::from_json)?;
        Ok(())
    }
}

fn tier_size(blocks: Option<usize>, bytes: Option<u64>) -> TierSize {
    blocks.map(TierSize::Blocks).or(bytes.map(TierSize::Bytes)).unwrap_or(TierSize::Auto)
}

fn gib_to_bytes(gib: f64) -> Result<u64> {
    ensure!(gib.is_finite() && gib >= 0.0, "--kv-offloading-size is {gib}; it must be 0 or more GiB");
    Ok((gib * bytesize::GIB as f64) as u64)
}
