//! The loop in which matmul and attention spend their time.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{Group, LANES, Simd};

/// The most rows in a tile: their sums take 12 of AVX2's 16 registers.
pub const TILE_ROWS: usize = 6;

/// 16 consecutive values of a row, in one cache line.
///
/// A tile keeps its rows' lines side by side, as `[line][row]`. The loop then reads one stream at constant offsets,
/// where separate rows would need a register each and could all fall into one set of the cache.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LANES]);

/// For each of `R` rows and `P` panels, adds `row[k] * panel[k]` to their sum, for each of the 16 k in order.
///
/// Vectors run across a panel's 16 columns, never along k. Each lane is therefore one chain of fused multiply-adds,
/// and has the same bits for any `R` and `P`, and however the chain is cut into calls.
///
/// `prefetch` is called with every even k: once for each cache line of a 16-bit panel.
#[inline(always)]
pub fn accumulate<S: Simd, G: Group, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::Vector; P]; R],
    rows: &[Line; R],
    panels: [&[G; LANES]; P],
    prefetch: impl Fn(usize),
) {
    for quarter in 0..LANES / 4 {
        for k in [4 * quarter, 4 * quarter + 2] {
            prefetch(k);
            step(s, sums, rows, panels, k);
            step(s, sums, rows, panels, k + 1);
        }
    }
}

/// The same for only some k. The others are never read.
#[inline(always)]
pub fn accumulate_part<S: Simd, G: Group, const R: usize>(
    s: S,
    sums: &mut [[S::Vector; 1]; R],
    rows: &[Line; R],
    panel: &[G; LANES],
    part: Range<usize>,
) {
    for k in part {
        step(s, sums, rows, [panel], k);
    }
}

#[inline(always)]
fn step<S: Simd, G: Group, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::Vector; P]; R],
    rows: &[Line; R],
    panels: [&[G; LANES]; P],
    k: usize,
) {
    for p in 0..P {
        let columns = panels[p][k].widen(s);
        for r in 0..R {
            sums[r][p] = s.in_order(s.fma(s.splat(rows[r].0[k]), columns, sums[r][p]));
        }
    }
}
