//! Checks on the ops' arguments, and access to their storage on the CPU.

use candle_core::{CpuStorage, DType, Storage, Tensor, WithDType, bail};

use crate::error::require;
use crate::{Batch, Heads, KvPool, Result};

/// Requires a whole matrix of this format and width, with at least `rows` rows.
pub fn matrix(name: &str, tensor: &Tensor, dtype: DType, rows: usize, width: usize) -> Result<()> {
    let fits = matches!(*tensor.dims(), [capacity, columns] if capacity >= rows && columns == width && width > 0);
    require!(fits && is_whole(tensor, dtype), "{name} is {tensor:?}, not {rows} or more rows of {width} {dtype:?}");
    Ok(())
}

/// Requires a whole vector of f32 with this length.
pub fn vector(name: &str, tensor: &Tensor, len: usize) -> Result<()> {
    require!(tensor.dims() == [len] && is_whole(tensor, DType::F32), "{name} is {tensor:?}, not {len} values of f32");
    Ok(())
}

fn is_whole(tensor: &Tensor, dtype: DType) -> bool {
    tensor.dtype() == dtype && tensor.is_contiguous() && tensor.layout().start_offset() == 0
}

/// Requires that `qkv` and the batch's blocks suit this layer of the pool, and returns the number of query heads.
pub fn query_heads(batch: &Batch, qkv: &Tensor, pool: &KvPool, layer: usize) -> Result<usize> {
    let Heads { query, kv, dim } = batch.heads();
    require!(layer < pool.layout().layers, "the pool has no layer {layer}");
    batch.require_fit(pool)?;
    matrix("qkv", qkv, DType::F32, batch.rows(), (query + 2 * kv) * dim)?;
    Ok(query)
}

/// The first `len` values of an op's output.
pub fn floats_mut(storage: &mut CpuStorage, len: usize) -> candle_core::Result<&mut [f32]> {
    match storage {
        CpuStorage::F32(values) => Ok(&mut values[..len]),
        _ => bail!("the CPU computes in f32"),
    }
}

/// Lends out the values of a tensor on the CPU.
pub fn with_values<D: WithDType, T>(tensor: &Tensor, read: impl FnOnce(&[D]) -> T) -> candle_core::Result<T> {
    match &*tensor.storage_and_layout().0 {
        Storage::Cpu(storage) => Ok(read(storage.as_slice()?)),
        _ => bail!("{tensor:?} is not on the CPU"),
    }
}
