//! Each output is one chain of fused multiply-adds over the inputs in order, so how the work is cut up changes no bit.

use std::array::from_fn;
use std::ops::Range;

use super::{Epilogue, Matmul};
use crate::cpu::{Bf16Group, Disjoint, F16Group, Group, LANES, Simd, TILE_ROWS, accumulate, math, vectorized};
use crate::weight::{PanelFormat, Panels};

/// The most rows in a task. They stay in the cache while the panels stream past.
const BAND_ROWS: usize = 16 * TILE_ROWS;
/// How far ahead of its use a weight is fetched, in bytes.
const PREFETCH: isize = 1024;

pub fn run(op: &Matmul, panels: &Panels, out: &mut [f32], x: &[f32]) {
    let cpu = op.backend.cpu();
    let (inputs, outputs) = (op.weight.inputs(), op.weight.outputs());
    let job = Job { panels, x, out: Disjoint::new(out), inputs, outputs, epilogue: op.epilogue };
    let bands = op.rows.div_ceil(BAND_ROWS);
    let band_rows = op.rows.div_ceil(bands.max(1)).next_multiple_of(TILE_ROWS);
    cpu.threads.run(bands * panels.pairs, |task| {
        let (first, pair) = (task / panels.pairs * band_rows, task % panels.pairs);
        let rows = first..op.rows.min(first + band_rows);
        match panels.format {
            PanelFormat::Bf16 => vectorized!(cpu.isa, |s| job.band::<_, Bf16Group>(s, rows, pair)),
            PanelFormat::F16 => vectorized!(cpu.isa, |s| job.band::<_, F16Group>(s, rows, pair)),
        }
    });
}

struct Job<'a> {
    panels: &'a Panels,
    x: &'a [f32],
    out: Disjoint<'a, f32>,
    inputs: usize,
    outputs: usize,
    epilogue: Epilogue,
}

impl Job<'_> {
    /// One task: some rows times one pair of panels.
    #[inline(always)]
    fn band<S: Simd, G: Group>(&self, s: S, rows: Range<usize>, pair: usize) {
        for first in rows.clone().step_by(TILE_ROWS) {
            match rows.end - first {
                1 => self.tile::<S, G, 1>(s, first, pair),
                2 => self.tile::<S, G, 2>(s, first, pair),
                3 => self.tile::<S, G, 3>(s, first, pair),
                4 => self.tile::<S, G, 4>(s, first, pair),
                5 => self.tile::<S, G, 5>(s, first, pair),
                _ => self.tile::<S, G, TILE_ROWS>(s, first, pair),
            }
        }
    }

    #[inline(always)]
    fn tile<S: Simd, G: Group, const R: usize>(&self, s: S, first: usize, pair: usize) {
        let rows: [_; R] = from_fn(|r| &self.x[(first + r) * self.inputs..]);
        let panels = [self.panels.panel::<G>(2 * pair), self.panels.panel(2 * pair + 1)];
        let mut sums = [[s.splat(0.0); 2]; R];
        if R <= 2 {
            // So few rows need both panels to keep the multipliers busy.
            sums = accumulate(s, sums, rows, panels, PREFETCH);
        } else {
            for (p, panel) in panels.into_iter().enumerate() {
                let column = accumulate(s, [[s.splat(0.0)]; R], rows, [panel], PREFETCH);
                for r in 0..R {
                    sums[r][p] = column[r][0];
                }
            }
        }
        for (r, sums) in sums.into_iter().enumerate() {
            self.finish(s, first + r, pair, sums);
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, row: usize, pair: usize, [mut left, mut right]: [S::Vector; 2]) {
        if let Some([left_bias, right_bias]) = self.panels.bias.as_chunks().0.get(pair) {
            (left, right) = (s.add(left, s.load(left_bias)), s.add(right, s.load(right_bias)));
        }
        if self.epilogue == Epilogue::Gate {
            self.write(s, row, pair * LANES, s.mul(math::silu(s, left), right));
        } else {
            self.write(s, row, 2 * pair * LANES, left);
            self.write(s, row, (2 * pair + 1) * LANES, right);
        }
    }

    /// Writes the lanes that are not padding.
    #[inline(always)]
    fn write<S: Simd>(&self, s: S, row: usize, column: usize, values: S::Vector) {
        let column = column.min(self.outputs);
        // SAFETY: only this task has this row and this pair of panels.
        let out = unsafe { self.out.part(row * self.outputs + column, LANES.min(self.outputs - column)) };
        let add = self.epilogue == Epilogue::Add;
        if let Some(out) = out.first_chunk_mut() {
            *out = s.store(if add { s.add(s.load(out), values) } else { values });
        } else {
            for (out, value) in out.iter_mut().zip(s.store(values)) {
                *out = if add { *out + value } else { value };
            }
        }
    }
}
