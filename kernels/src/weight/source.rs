//! A weight as a checkpoint holds it.

use half::{bf16, f16};

use crate::Result;
use crate::error::require;

/// Where a matrix's values come from. Bytes are little-endian and row-major, at any alignment.
#[derive(Clone, Copy)]
pub enum Values<'a> {
    /// bfloat16.
    Bf16(&'a [u8]),
    /// IEEE half precision.
    F16(&'a [u8]),
    /// Single precision, which packing rounds to bfloat16.
    F32(&'a [u8]),
    /// Fills in the row with the given index. It is called from several threads, in any order.
    Rows(&'a (dyn Fn(usize, &mut [f32]) + Sync)),
}

/// The weight and bias of a linear layer, `y = x W^T + bias`.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// One for each output.
    pub rows: usize,
    /// One for each input.
    pub columns: usize,
    /// The entries of `W`.
    pub values: Values<'a>,
    /// One for each output.
    pub bias: Option<&'a [f32]>,
}

impl Matrix<'_> {
    pub(super) fn validate(&self) -> Result<()> {
        let Self { rows, columns, .. } = *self;
        let sized = match self.values {
            Values::Bf16(bytes) | Values::F16(bytes) => bytes.len() == rows * columns * 2,
            Values::F32(bytes) => bytes.len() == rows * columns * 4,
            Values::Rows(_) => true,
        };
        require!(rows > 0 && columns > 0 && sized, "the values do not make a {rows} x {columns} matrix");
        require!(self.bias.is_none_or(|bias| bias.len() == rows), "the bias does not have {rows} values");
        Ok(())
    }

    /// The part and its row behind a row of the parts laid end to end, unless that is past the last.
    pub(super) fn locate(parts: &[Self], mut row: usize) -> Option<(&Self, usize)> {
        for part in parts {
            if row < part.rows {
                return Some((part, row));
            }
            row -= part.rows;
        }
        None
    }

    /// Widens one row into `out`, which has `columns` values.
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        match self.values {
            Values::Bf16(bytes) => decode(bytes, row, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Values::F16(bytes) => decode(bytes, row, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Values::F32(bytes) => decode(bytes, row, out, f32::from_le_bytes),
            Values::Rows(fill) => fill(row, out),
        }
    }
}

fn decode<const N: usize>(bytes: &[u8], row: usize, out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
    let encoded = &bytes.as_chunks().0[row * out.len()..];
    for (out, &bytes) in out.iter_mut().zip(encoded) {
        *out = value(bytes);
    }
}
