//! 16-bit weights: an output is one chain of fused multiply-adds over the inputs in order.

use std::array::from_fn;
use std::marker::PhantomData;
use std::sync::{MutexGuard, PoisonError};

use bytemuck::Zeroable;

use super::{Product, Sums, prefetch_distance};
use crate::cpu::{Cpu, Group, LANES, Line, Simd, TILE_ROWS, accumulate};
use crate::weight::Panels;

pub struct Float<'a, G> {
    panels: &'a Panels,
    /// The rows, as `[tile][line][row]`, padded with zeros as the panels are. The last tile may have fewer rows.
    x: MutexGuard<'a, Vec<Line>>,
    /// The lines in a row.
    lines: usize,
    format: PhantomData<G>,
}

impl<'a, G> Float<'a, G> {
    pub fn new(cpu: &'a Cpu, panels: &'a Panels, values: &[f32], inputs: usize) -> Self {
        let lines = inputs.div_ceil(LANES);
        let len = values.len() / inputs * lines;
        let mut x = cpu.tiles.lock().unwrap_or_else(PoisonError::into_inner);
        if x.len() < len {
            x.resize(len, Line::zeroed());
        }
        cpu.threads.for_each_chunk(&mut x[..len], TILE_ROWS * lines, |tile, out| {
            let rows = out.len() / lines;
            for (r, row) in values[tile * TILE_ROWS * inputs..].chunks(inputs).take(rows).enumerate() {
                let (whole, tail) = row.as_chunks();
                let mut padded = [0.0; LANES];
                padded[..tail.len()].copy_from_slice(tail);
                for line in 0..lines {
                    out[line * rows + r] = Line(*whole.get(line).unwrap_or(&padded));
                }
            }
        });
        Self { panels, x, lines, format: PhantomData }
    }
}

impl<G: Group> Product for Float<'_, G> {
    #[inline(always)]
    fn sums<S: Simd, const R: usize, const P: usize, const COLD: bool>(
        &self,
        s: S,
        first: usize,
        panels: [usize; P],
    ) -> Sums<S, R, P> {
        let tile = &self.x[first * self.lines..].as_chunks::<R>().0[..self.lines];
        let panels: [_; P] = from_fn(|p| &self.panels.panel::<[G; LANES]>(panels[p])[..self.lines]);
        let ahead = prefetch_distance(P) / size_of::<G>();
        let mut sums = [[s.splat(0.0); P]; R];
        for (line, rows) in tile.iter().enumerate() {
            let panels: [_; P] = from_fn(|p| &panels[p][line]);
            accumulate(s, &mut sums, rows, panels, |k| {
                if COLD {
                    panels.iter().for_each(|panel| s.prefetch(panel.as_ptr().wrapping_add(k + ahead).cast()));
                }
            });
        }
        sums
    }
}
