//! An inference server for Qwen-family models with a paged, two-tier KV cache. The same tokens give the same logits,
//! bit for bit, whatever the batch or the cache did.

mod cli;
mod commands;
mod engine_args;

pub use cli::run_command_line;
