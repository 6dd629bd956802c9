//! Multiplies activations by a packed weight, with the bias, the SiLU gate or the residual sum applied on the way out.

mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod reference;

#[cfg(feature = "cuda")]
use candle_core::CudaStorage;
use candle_core::{CpuStorage, DType, InplaceOp2, Layout, Tensor};

use super::operand;
#[cfg(feature = "cuda")]
use crate::cuda::address;
use crate::error::require;
use crate::{Backend, PackedWeight, Result};

/// Sets the first `rows` rows of `out` to the layer's output. `out` is f32, or in the activation format if the weight
/// is gated.
pub fn matmul(backend: &Backend, out: &Tensor, x: &Tensor, weight: &PackedWeight, rows: usize) -> Result<()> {
    let epilogue = if weight.is_gated() { Epilogue::Gate } else { Epilogue::Store };
    Matmul { backend, weight, rows, epilogue }.apply(out, x)
}

/// Adds the layer's output to the first `rows` rows of `out`.
pub fn matmul_add(backend: &Backend, out: &Tensor, x: &Tensor, weight: &PackedWeight, rows: usize) -> Result<()> {
    require!(!weight.is_gated(), "a gated weight's output cannot be added");
    Matmul { backend, weight, rows, epilogue: Epilogue::Add }.apply(out, x)
}

/// What becomes of the finished sums. matmul.cu has its twin.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
enum Epilogue {
    Store,
    Add,
    Gate,
}

struct Matmul<'a> {
    backend: &'a Backend,
    weight: &'a PackedWeight,
    rows: usize,
    epilogue: Epilogue,
}

impl Matmul<'_> {
    fn apply(&self, out: &Tensor, x: &Tensor) -> Result<()> {
        let activation = self.backend.activation_dtype();
        let output = if self.epilogue == Epilogue::Gate { activation } else { DType::F32 };
        operand::matrix("x", x, activation, self.rows, self.weight.inputs())?;
        operand::matrix("out", out, output, self.rows, self.weight.outputs())?;
        Ok(out.inplace_op2(x, self)?)
    }
}

impl InplaceOp2 for Matmul<'_> {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn cpu_fwd(&self, out: &mut CpuStorage, _: &Layout, x: &CpuStorage, _: &Layout) -> candle_core::Result<()> {
        let out = operand::floats_mut(out, self.rows * self.weight.outputs())?;
        cpu::run(self, self.weight.on_cpu()?, out, &x.as_slice()?[..self.rows * self.weight.inputs()]);
        Ok(())
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, out: &mut CudaStorage, _: &Layout, x: &CudaStorage, _: &Layout) -> candle_core::Result<()> {
        Ok(cuda::run(self, address(out)?, address(x)?)?)
    }
}
