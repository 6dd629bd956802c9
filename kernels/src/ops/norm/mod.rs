//! RMS norm.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub mod reference;

#[cfg(feature = "cuda")]
use candle_core::CudaStorage;
use candle_core::{CpuStorage, DType, InplaceOp3, Layout, Tensor};

use super::operand;
#[cfg(feature = "cuda")]
use crate::cuda::address;
use crate::{Batch, Result};

/// Divides each row of `x` by its root mean square and multiplies it by `weight`, into the same row of `out`.
pub fn rms_norm(batch: &Batch, out: &Tensor, x: &Tensor, weight: &Tensor, eps: f32) -> Result<()> {
    RmsNorm { batch, selected: false, eps }.apply(out, x, weight)
}

/// Like [`rms_norm`], but row `i` of `out` comes from the `i`-th selected row of `x`.
pub fn rms_norm_selected(batch: &Batch, out: &Tensor, x: &Tensor, weight: &Tensor, eps: f32) -> Result<()> {
    RmsNorm { batch, selected: true, eps }.apply(out, x, weight)
}

struct RmsNorm<'a> {
    batch: &'a Batch,
    selected: bool,
    eps: f32,
}

impl RmsNorm<'_> {
    fn rows(&self) -> usize {
        if self.selected { self.batch.selected() } else { self.batch.rows() }
    }

    fn apply(&self, out: &Tensor, x: &Tensor, weight: &Tensor) -> Result<()> {
        let width = weight.elem_count();
        operand::vector("weight", weight, width)?;
        operand::matrix("x", x, DType::F32, self.batch.rows(), width)?;
        operand::matrix("out", out, self.batch.backend().activation_dtype(), self.rows(), width)?;
        Ok(out.inplace_op3(x, weight, self)?)
    }
}

impl InplaceOp3 for RmsNorm<'_> {
    fn name(&self) -> &'static str {
        "rms_norm"
    }

    fn cpu_fwd(
        &self,
        out: &mut CpuStorage,
        _: &Layout,
        x: &CpuStorage,
        _: &Layout,
        weight: &CpuStorage,
        weight_layout: &Layout,
    ) -> candle_core::Result<()> {
        let width = weight_layout.shape().elem_count();
        cpu::run(self, operand::floats_mut(out, self.rows() * width)?, x.as_slice()?, &weight.as_slice()?[..width]);
        Ok(())
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        out: &mut CudaStorage,
        _: &Layout,
        x: &CudaStorage,
        _: &Layout,
        weight: &CudaStorage,
        weight_layout: &Layout,
    ) -> candle_core::Result<()> {
        Ok(cuda::run(self, address(out)?, address(x)?, address(weight)?, weight_layout.shape().elem_count())?)
    }
}
