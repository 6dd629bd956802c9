//! Causal attention over the paged KV pool, for any mix of prefill and decode.

mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod reference;

#[cfg(feature = "cuda")]
use candle_core::CudaStorage;
use candle_core::{CpuStorage, InplaceOp2, Layout, Tensor};

use super::operand;
#[cfg(feature = "cuda")]
use crate::cuda::address;
use crate::{Batch, KvPool, Result};

/// Lets each query in `qkv` attend to its own position and all before it, which must be in the pool already. Scores
/// are scaled by `1 / sqrt(head_dim)`, and neighbouring query heads share a KV head.
pub fn attention(batch: &Batch, out: &Tensor, qkv: &Tensor, pool: &KvPool, layer: usize) -> Result<()> {
    let heads = operand::query_heads(batch, qkv, pool, layer)?;
    operand::matrix("out", out, batch.backend().activation_dtype(), batch.rows(), heads * pool.layout().head_dim)?;
    Ok(out.inplace_op2(qkv, &Attention { batch, pool, layer, heads })?)
}

struct Attention<'a> {
    batch: &'a Batch,
    pool: &'a KvPool,
    layer: usize,
    heads: usize,
}

impl InplaceOp2 for Attention<'_> {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn cpu_fwd(&self, out: &mut CpuStorage, l: &Layout, qkv: &CpuStorage, _: &Layout) -> candle_core::Result<()> {
        let out = operand::floats_mut(out, l.shape().elem_count())?;
        cpu::run(self, self.pool.on_cpu(self.layer)?, out, qkv.as_slice()?);
        Ok(())
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, out: &mut CudaStorage, _: &Layout, qkv: &CudaStorage, _: &Layout) -> candle_core::Result<()> {
        Ok(cuda::run(self, address(out)?, address(qkv)?)?)
    }
}
