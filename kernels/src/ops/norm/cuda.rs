//! Launches norm.cu.

use super::RmsNorm;
use crate::Result;
use crate::cuda::{Address, Kernel};
use crate::error::require;

const RMS_NORM: Kernel = Kernel { name: "rms_norm", threads: 256, shared_bytes: 8 * size_of::<f32>() };

#[repr(C)]
struct NormArgs {
    x: Address,
    selected: Address,
    weight: Address,
    out: Address,
    width: i32,
    epsilon: f32,
}

pub fn run(op: &RmsNorm, out: Address, x: Address, weight: Address, width: usize) -> Result<()> {
    let (gpu, batch) = op.batch.on_gpu()?;
    require!(width.is_multiple_of(4), "a row of {width} values cannot be read four at a time");
    let selected = if op.selected { batch.selection.address() } else { 0 };
    let args = NormArgs { x, selected, weight, out, width: width as i32, epsilon: op.eps };
    // SAFETY: the op checked the tensors, and the batch its selection.
    unsafe { gpu.launch(RMS_NORM, [op.rows(), 1], args) }
}
