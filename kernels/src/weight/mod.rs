//! Weights, rearranged once at load into the order that the matmul reads them in.

mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod quantize;
mod source;

pub(crate) use cpu::{Int8Run, PanelFormat, Panels};
pub use quantize::Quantization;
pub(crate) use quantize::{RUN, nearest, quantize};
pub use source::{Matrix, Values};

use crate::error::require;
use crate::{Backend, Result};

/// One or more linear layers that share their input, packed for one back end.
pub struct PackedWeight {
    inputs: usize,
    outputs: usize,
    gated: bool,
    storage: Storage,
}

enum Storage {
    Cpu(Panels),
    #[cfg(feature = "cuda")]
    Cuda(cuda::Fragments),
}

impl PackedWeight {
    /// Packs layers whose outputs lie side by side, such as q, k and v. On the CPU they stay in f16 if all of them
    /// are. Otherwise they are stored in bf16, unless the back end quantizes them.
    pub fn new(backend: &Backend, parts: &[Matrix]) -> Result<Self> {
        Self::pack(backend, parts, false)
    }

    /// Packs two layers so that a matmul gives `silu(gate(x)) * up(x)`, and neither factor is ever written to memory.
    pub fn gated(backend: &Backend, gate: Matrix, up: Matrix) -> Result<Self> {
        require!(gate.rows == up.rows, "a gate of {} outputs cannot gate {}", gate.rows, up.rows);
        Self::pack(backend, &[gate, up], true)
    }

    fn pack(backend: &Backend, parts: &[Matrix], gated: bool) -> Result<Self> {
        require!(!parts.is_empty(), "a weight has no parts");
        let inputs = parts[0].columns;
        for part in parts {
            part.validate()?;
            require!(part.columns == inputs, "a weight's parts have {inputs} and {} inputs", part.columns);
        }
        let outputs = if gated { parts[0].rows } else { parts.iter().map(|part| part.rows).sum() };
        let storage = match backend.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => Storage::Cuda(cuda::Fragments::pack(backend, parts, gated)?),
            _ => Storage::Cpu(Panels::pack(backend.cpu(), parts, gated, backend.quantization())?),
        };
        Ok(Self { inputs, outputs, gated, storage })
    }

    /// The width of a matmul's input.
    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// The width of a matmul's output.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The memory that it takes, which is also what a matmul reads.
    pub fn bytes(&self) -> usize {
        match &self.storage {
            Storage::Cpu(panels) => panels.bytes(),
            #[cfg(feature = "cuda")]
            Storage::Cuda(fragments) => fragments.values.bytes(),
        }
    }

    pub(crate) fn is_gated(&self) -> bool {
        self.gated
    }

    pub(crate) fn on_cpu(&self) -> candle_core::Result<&Panels> {
        match &self.storage {
            Storage::Cpu(panels) => Ok(panels),
            #[cfg(feature = "cuda")]
            Storage::Cuda(_) => candle_core::bail!("the weight is not on the CPU"),
        }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn on_gpu(&self) -> Result<&cuda::Fragments> {
        match &self.storage {
            Storage::Cpu(_) => Err(crate::Error::Invalid("the weight is not on a GPU".into())),
            Storage::Cuda(fragments) => Ok(fragments),
        }
    }
}
