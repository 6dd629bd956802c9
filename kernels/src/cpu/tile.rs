//! The loop in which matmul and attention spend their time.

use super::{Group, Simd};

/// The most rows in a tile: their sums take 12 of AVX2's 16 registers.
pub const TILE_ROWS: usize = 6;

/// For each of `R` rows and `P` panels, adds `row[k] * panel[k]` to their sum, for every k in order.
///
/// Vectors run across a panel's 16 columns, never along k. Each lane is therefore one chain of fused multiply-adds,
/// and has the same bits for any `R` and `P`, and if the chain is cut into several calls.
///
/// `prefetch` is called with every even k: once for each cache line of a 16-bit panel.
#[inline(always)]
pub fn accumulate<S: Simd, G: Group, const R: usize, const P: usize>(
    s: S,
    mut sums: [[S::Vector; P]; R],
    rows: [&[f32]; R],
    panels: [&[G]; P],
    prefetch: impl Fn(usize),
) -> [[S::Vector; P]; R] {
    let depth = panels[0].len();
    assert!(rows.iter().all(|row| row.len() >= depth) && panels.iter().all(|panel| panel.len() == depth));
    for pair in 0..depth / 2 {
        prefetch(2 * pair);
        for k in [2 * pair, 2 * pair + 1] {
            // SAFETY: k is below `depth`.
            unsafe { step(s, &mut sums, rows, panels, k) };
        }
    }
    if depth % 2 == 1 {
        // SAFETY: as above.
        unsafe { step(s, &mut sums, rows, panels, depth - 1) };
    }
    sums
}

/// # Safety
/// Every row and panel must be longer than `k`.
#[inline(always)]
unsafe fn step<S: Simd, G: Group, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::Vector; P]; R],
    rows: [&[f32]; R],
    panels: [&[G]; P],
    k: usize,
) {
    for p in 0..P {
        // SAFETY: the caller checked the length.
        let columns = unsafe { panels[p].get_unchecked(k) }.widen(s);
        for r in 0..R {
            // SAFETY: as above.
            sums[r][p] = s.fma(s.splat(unsafe { *rows[r].get_unchecked(k) }), columns, sums[r][p]);
        }
    }
}
