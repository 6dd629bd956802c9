//! The GPU's layout, which weight.cuh describes.
//!
//! A gated weight's panel is 8 outputs of the gate and the same 8 of the layer that it gates, so that one lane ends up
//! with both factors.

use half::bf16;

use super::{Matrix, Quantization, RUN, quantize};
use crate::cuda::DeviceBuffer;
use crate::{Backend, Error, Result};

pub const PANEL: usize = 16;
pub const GROUP: usize = RUN;
const GROUP_VALUES: usize = PANEL * GROUP;

/// Outputs and inputs are padded with zeros to these, the largest that a matmul's tile has.
const OUTPUT_UNIT: usize = 256;
const INPUT_UNIT: usize = 128;

/// Rows are read 16 bytes at a time.
const WIDTH_UNIT: usize = 8;

const WHAT: &str = "the model's weights";

#[derive(Clone, Copy)]
pub enum Format {
    Bf16,
    Int8,
}

impl Format {
    pub fn group_bytes(self) -> usize {
        match self {
            Self::Bf16 => GROUP_VALUES * size_of::<bf16>(),
            Self::Int8 => GROUP_VALUES + PANEL * size_of::<bf16>(),
        }
    }

    /// Writes the 32 values of one of a group's 16 outputs.
    fn encode(self, group: &mut [u8], column: usize, values: &[f32; GROUP]) {
        let index = |k: usize| (k / 16 * 32 + column % 8 * 4 + k % 8 / 2) * 8 + column / 8 * 4 + k % 16 / 8 * 2 + k % 2;
        match self {
            Self::Bf16 => {
                for (k, &value) in values.iter().enumerate() {
                    group.as_chunks_mut().0[index(k)] = bf16::from_f32(value).to_le_bytes();
                }
            }
            Self::Int8 => {
                let (integers, scale) = quantize(values);
                for (k, integer) in integers.into_iter().enumerate() {
                    group[index(k)] = integer as u8;
                }
                group[GROUP_VALUES..].as_chunks_mut().0[column % 8 * 2 + column / 8] =
                    bf16::from_f32(scale).to_le_bytes();
            }
        }
    }
}

pub struct Fragments {
    pub format: Format,
    /// The packed outputs, before padding. A gated weight has two for each result.
    pub columns: usize,
    pub values: DeviceBuffer,
    pub bias: Option<DeviceBuffer>,
}

impl Fragments {
    pub(super) fn pack(backend: &Backend, parts: &[Matrix], gated: bool) -> Result<Self> {
        let (gpu, inputs) = (backend.gpu()?, parts[0].columns);
        let format = match backend.quantization() {
            None => Format::Bf16,
            Some(Quantization::Int8) => Format::Int8,
        };
        for width in [inputs].into_iter().chain(gated.then_some(parts[0].rows)) {
            if width % WIDTH_UNIT != 0 {
                let rule = format!("on CUDA a layer's width must be a multiple of {WIDTH_UNIT}");
                return Err(Error::Unsupported(format!("{rule}, and {width} is not; use --device cpu")));
            }
        }
        let source = |column: usize| match gated {
            true => Matrix::locate(&parts[column / 8 % 2..][..1], column / PANEL * 8 + column % 8),
            false => Matrix::locate(parts, column),
        };
        let columns: usize = parts.iter().map(|part| part.rows).sum();
        let (padded_columns, padded_inputs) =
            (columns.next_multiple_of(OUTPUT_UNIT), inputs.next_multiple_of(INPUT_UNIT));

        let panel_bytes = padded_inputs / GROUP * format.group_bytes();
        let mut packed = vec![0; padded_columns / PANEL * panel_bytes];
        backend.cpu().threads.for_each_chunk(&mut packed, panel_bytes, |panel, bytes| {
            let mut row = vec![0.0; padded_inputs];
            for column in 0..PANEL {
                let Some((part, index)) = source(panel * PANEL + column) else { continue };
                part.read_row(index, &mut row[..inputs]);
                for (group, values) in bytes.chunks_mut(format.group_bytes()).zip(row.as_chunks().0) {
                    format.encode(group, column, values);
                }
            }
        });

        let bias = parts.iter().any(|part| part.bias.is_some()).then(|| {
            let bias = |column| source(column).and_then(|(part, index)| Some(part.bias?[index])).unwrap_or(0.0);
            DeviceBuffer::holding(gpu, WHAT, bytemuck::cast_slice(&(0..padded_columns).map(bias).collect::<Vec<f32>>()))
        });
        Ok(Self { format, columns, values: DeviceBuffer::holding(gpu, WHAT, &packed)?, bias: bias.transpose()? })
    }
}
