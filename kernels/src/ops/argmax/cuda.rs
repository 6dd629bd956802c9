//! Launches argmax.cu.

use super::Argmax;
use crate::Result;
use crate::cuda::{Address, Kernel};

const ARGMAX: Kernel = Kernel { name: "argmax", threads: 1024, shared_bytes: 32 * size_of::<(f32, u32)>() };

#[repr(C)]
struct ArgmaxArgs {
    logits: Address,
    ids: Address,
    width: u32,
}

pub fn run(op: &Argmax, ids: Address, logits: Address) -> Result<()> {
    // SAFETY: the op checked both tensors.
    unsafe { op.backend.gpu()?.launch(ARGMAX, [op.rows, 1], ArgmaxArgs { logits, ids, width: op.vocabulary as u32 }) }
}
