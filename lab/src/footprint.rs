//! The size of a model's KV, for work that runs no model.

use rekindle_kernels::{KvDtype, KvLayout};
use rekindle_models::{Model, ModelOptions};

use crate::LabError;

/// The layout of `model`'s blocks, by default in 16 bits. It downloads no weights.
pub fn kv_layout(model: &str, block_size: usize, dtype: Option<KvDtype>) -> Result<KvLayout, LabError> {
    let mut options = ModelOptions::new(model);
    options.dummy_weights = true;
    // A download runs on a runtime of its own, which it cannot start on a thread that has one.
    let opened = std::thread::spawn(move || Model::open(&options)).join();
    let model = opened.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(LabError::own)?;
    Ok(model.config.kv_layout(block_size, dtype.unwrap_or(KvDtype::F16)))
}
