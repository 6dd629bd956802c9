//! 8-bit weights. Activations are scaled to integers too, in the same runs of 32 and each row by itself. A run's sum is
//! then an exact integer, and an output is one chain of fused multiply-adds over the runs in order.
//!
//! The activations keep 16 bits. Multiplying those is as fast as multiplying bytes without overflow, and an outlier
//! then costs its neighbours no accuracy.

use std::array::from_fn;

use bytemuck::Zeroable;

use super::{Product, Sums, prefetch_distance};
use crate::cpu::{Cpu, Group, Simd, vectorized};
use crate::weight::{Int8Run, Panels, RUN, nearest};

/// 32 activations of one row.
#[derive(Clone, Copy, Zeroable)]
struct Activations {
    integers: [i16; RUN],
    scale: f32,
}

impl Activations {
    #[inline(always)]
    fn new(values: &[f32; RUN]) -> Self {
        // Magnitudes order as their bits do, with NaN last, so a NaN reaches the output through the scale.
        let largest = f32::from_bits(values.iter().fold(1e-30f32.to_bits(), |max, x| max.max(x.abs().to_bits())));
        let limit = f32::from(i16::MAX);
        let inverse = limit / largest;
        Self { integers: from_fn(|i| nearest(values[i] * inverse)), scale: largest / limit }
    }
}

pub struct Int8<'a> {
    panels: &'a Panels,
    x: Vec<Activations>,
    /// The runs in a row.
    runs: usize,
}

impl<'a> Int8<'a> {
    pub fn new(cpu: &Cpu, panels: &'a Panels, values: &[f32], inputs: usize) -> Self {
        let runs = inputs.div_ceil(RUN);
        let mut x = vec![Activations::zeroed(); values.len() / inputs * runs];
        cpu.for_each_row(&mut x, runs, |row, out| {
            let (whole, tail) = values[row * inputs..][..inputs].as_chunks();
            let mut padded = [0.0; RUN];
            padded[..tail.len()].copy_from_slice(tail);
            vectorized!(cpu.isa, |_s| {
                for (index, out) in out.iter_mut().enumerate() {
                    *out = Activations::new(whole.get(index).unwrap_or(&padded));
                }
            })
        });
        Self { panels, x, runs }
    }
}

impl Product for Int8<'_> {
    #[inline(always)]
    fn sums<S: Simd, const R: usize, const P: usize, const COLD: bool>(
        &self,
        s: S,
        first: usize,
        panels: [usize; P],
    ) -> Sums<S, R, P> {
        let rows: [_; R] = from_fn(|r| &self.x[(first + r) * self.runs..][..self.runs]);
        let panels = panels.map(|index| &self.panels.panel::<Int8Run>(index)[..self.runs]);
        let mut sums = [[s.splat(0.0); P]; R];
        for run in 0..self.runs {
            let x: [_; R] = from_fn(|r| &rows[r][run]);
            let weights: [_; P] = from_fn(|p| &panels[p][run]);
            let exact = exact_sums::<S, R, P, COLD>(s, x, weights);
            for p in 0..P {
                let scales = weights[p].scales.widen(s);
                for r in 0..R {
                    sums[r][p] = s.fma(s.to_floats(exact[r][p]), s.mul(scales, s.splat(x[r].scale)), sums[r][p]);
                }
            }
        }
        sums
    }
}

/// 32 products of 8 and 16 bits cannot overflow 32.
#[inline(always)]
fn exact_sums<S: Simd, const R: usize, const P: usize, const COLD: bool>(
    s: S,
    x: [&Activations; R],
    weights: [&Int8Run; P],
) -> [[S::Integers; P]; R] {
    let mut sums = [[S::Integers::zeroed(); P]; R];
    for index in 0..RUN / 2 {
        for (p, weights) in weights.iter().enumerate() {
            let pairs = &weights.integers[index];
            if COLD {
                s.prefetch(pairs.as_ptr().cast::<u8>().wrapping_add(prefetch_distance(P)));
            }
            let pairs = s.load_pairs(pairs);
            for r in 0..R {
                sums[r][p] = s.add_products(sums[r][p], pairs, x[r].integers.as_chunks().0[index]);
            }
        }
    }
    sums
}
