//! Reads a step's results: the likeliest tokens, found on the device, or whole rows of logits.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub mod reference;

use bytemuck::Pod;
#[cfg(feature = "cuda")]
use candle_core::CudaStorage;
use candle_core::{CpuStorage, DType, InplaceOp2, Layout, Tensor, WithDType, bail};

use super::operand;
#[cfg(feature = "cuda")]
use crate::cuda::address;
use crate::{Backend, Result};

/// Sets the first `rows` rows of `ids`, a column of u32, to the id of each row's largest logit: the lowest on a tie.
pub fn argmax(backend: &Backend, ids: &Tensor, logits: &Tensor, rows: usize) -> Result<()> {
    let vocabulary = logits.dim(1)?;
    operand::matrix("logits", logits, DType::F32, rows, vocabulary)?;
    operand::matrix("ids", ids, DType::U32, rows, 1)?;
    Ok(ids.inplace_op2(logits, &Argmax { backend, rows, vocabulary })?)
}

/// The first `rows` ids that [`argmax`] found.
pub fn read_ids(backend: &Backend, ids: &Tensor, rows: usize) -> Result<Vec<u32>> {
    operand::matrix("ids", ids, DType::U32, rows, 1)?;
    read_values(backend, ids, rows, <[u32]>::to_vec)
}

/// Lends the first `rows` rows of logits to `read`. On the CPU nothing is copied.
pub fn read_logits<T>(backend: &Backend, logits: &Tensor, rows: usize, read: impl FnOnce(&[f32]) -> T) -> Result<T> {
    let vocabulary = logits.dim(1)?;
    operand::matrix("logits", logits, DType::F32, rows, vocabulary)?;
    read_values(backend, logits, rows * vocabulary, read)
}

fn read_values<V: WithDType + Pod, T>(
    backend: &Backend,
    tensor: &Tensor,
    len: usize,
    read: impl FnOnce(&[V]) -> T,
) -> Result<T> {
    match backend.device() {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(_) => {
            let first = crate::cuda::tensor_address(tensor)?;
            // SAFETY: both callers checked that the tensor holds that many values.
            unsafe { backend.gpu()?.receive(first, len, read) }
        }
        _ => Ok(operand::with_values(tensor, |values| read(&values[..len]))?),
    }
}

struct Argmax<'a> {
    backend: &'a Backend,
    rows: usize,
    vocabulary: usize,
}

impl InplaceOp2 for Argmax<'_> {
    fn name(&self) -> &'static str {
        "argmax"
    }

    fn cpu_fwd(&self, ids: &mut CpuStorage, _: &Layout, logits: &CpuStorage, _: &Layout) -> candle_core::Result<()> {
        let CpuStorage::U32(ids) = ids else { bail!("token ids are u32") };
        cpu::run(self, &mut ids[..self.rows], logits.as_slice()?);
        Ok(())
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, ids: &mut CudaStorage, _: &Layout, logits: &CudaStorage, _: &Layout) -> candle_core::Result<()> {
        Ok(cuda::run(self, address(ids)?, address(logits)?)?)
    }
}
