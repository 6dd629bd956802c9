//! One thread normalizes a whole row.

use super::RmsNorm;
use crate::cpu::{math, vectorized};

pub fn run(op: &RmsNorm, out: &mut [f32], x: &[f32], weight: &[f32]) {
    let (cpu, width) = (op.batch.backend().cpu(), weight.len());
    cpu.for_each_row(out, width, |row, out| {
        let source = if op.selected { op.batch.selection[row] } else { row };
        out.copy_from_slice(&x[source * width..][..width]);
        vectorized!(cpu.isa, |s| math::rms_norm(s, out, weight, op.eps));
    });
}
