//! Reads a step's results: the likeliest tokens, found on the device, or whole rows of logits.

mod cpu;
pub mod reference;

use candle_core::{CpuStorage, DType, InplaceOp2, Layout, Tensor, bail};

use super::operand;
use crate::{Backend, Result};

/// Sets the first `rows` rows of `ids`, a column of u32, to the id of each row's largest logit: the lowest on a tie.
pub fn argmax(backend: &Backend, ids: &Tensor, logits: &Tensor, rows: usize) -> Result<()> {
    let vocabulary = logits.dim(1)?;
    operand::matrix("logits", logits, DType::F32, rows, vocabulary)?;
    operand::matrix("ids", ids, DType::U32, rows, 1)?;
    Ok(ids.inplace_op2(logits, &Argmax { backend, rows, vocabulary })?)
}

/// The first `rows` ids that [`argmax`] found.
pub fn read_ids(ids: &Tensor, rows: usize) -> Result<Vec<u32>> {
    operand::matrix("ids", ids, DType::U32, rows, 1)?;
    Ok(operand::with_values(ids, |ids| ids[..rows].to_vec())?)
}

/// Lends one row of logits to `read`. On the CPU nothing is copied.
pub fn read_logits<T>(logits: &Tensor, row: usize, read: impl FnOnce(&[f32]) -> T) -> Result<T> {
    let vocabulary = logits.dim(1)?;
    operand::matrix("logits", logits, DType::F32, row + 1, vocabulary)?;
    Ok(operand::with_values(logits, |logits| read(&logits[row * vocabulary..][..vocabulary]))?)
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
}
