//! The arithmetic of attention: a few queries' softmax over one split.

use std::ops::Range;

use crate::cpu::{Group, LANES, Line, Simd, TILE_ROWS, accumulate, accumulate_part, math};
use crate::kv::PAGE;

/// The positions in a split. Changing this changes the results' last bits.
pub const SPLIT: usize = 256;
pub const SPLIT_PAGES: usize = SPLIT / PAGE;

/// 16 positions of one head, in squares of 16 dimensions: first the keys' squares, as `[dimension][position]`, and then
/// the values', as `[position][dimension]`.
pub type Page<'a, G> = &'a [[G; LANES]];

/// A few queries on their way through one split.
pub struct Tile<'a, G> {
    pub pages: &'a [Page<'a, G>; SPLIT_PAGES],
    /// As `[line][query]`.
    pub queries: &'a [Line],
    /// Room for the scores, as `[page][query]`.
    pub scores: &'a mut [Line; SPLIT_PAGES * TILE_ROWS],
    pub states: &'a mut [f32],
    pub scale: f32,
}

impl<G: Group> Tile<'_, G> {
    /// Sets the state of each query that sees any of the split. `visible` counts the positions that each sees, and does
    /// not fall from one query to the next. `COLD` pages are not yet in the cache, and are prefetched.
    #[inline(always)]
    pub fn attend<S: Simd, const R: usize, const COLD: bool>(&mut self, s: S, visible: [usize; R]) {
        let lines = self.pages[0].len() / 2;
        let (head_dim, stride) = (lines * LANES, lines * LANES + 2);
        self.score::<S, R, COLD>(s, visible[R - 1].div_ceil(PAGE));
        let weights = self.scores.as_chunks_mut::<R>().0;
        for (r, &visible) in visible.iter().enumerate() {
            let (max, sum) = softmax(s, weights, r, visible, self.scale);
            self.states[r * stride + head_dim..][..2].copy_from_slice(&[max, sum]);
        }

        // A masked value is never read, since an unwritten slot may hold NaN and even a weight of 0 would spread it.
        // So the queries go together as far as all of them see, and then each goes on alone.
        let (whole_pages, common) = (visible[0] / PAGE, visible[0]);
        for line in 0..lines {
            let mut sums = [[s.splat(0.0)]; R];
            for (page, weights) in self.pages[..whole_pages].iter().zip(&*weights) {
                let values = &page[lines + line];
                accumulate(s, &mut sums, weights, [values], |k| {
                    if COLD {
                        s.prefetch(values.as_ptr().wrapping_add(LANES + k).cast());
                    }
                });
            }
            if common % PAGE > 0 {
                let values = &self.pages[whole_pages][lines + line];
                accumulate_part(s, &mut sums, &weights[whole_pages], values, 0..common % PAGE);
            }
            for (r, sum) in sums.into_iter().enumerate() {
                let mut sum = [sum];
                for (page, slots) in by_page(common..visible[r]) {
                    let weights = std::array::from_ref(&weights[page][r]);
                    accumulate_part(s, &mut sum, weights, &self.pages[page][lines + line], slots);
                }
                self.states[r * stride + line * LANES..][..LANES].copy_from_slice(&s.store(sum[0][0]));
            }
        }
    }

    /// Each score is one chain over the head's dimensions.
    #[inline(always)]
    fn score<S: Simd, const R: usize, const COLD: bool>(&mut self, s: S, pages: usize) {
        let lines = self.pages[0].len() / 2;
        let queries = &self.queries.as_chunks::<R>().0[..lines];
        for (index, out) in self.scores.as_chunks_mut::<R>().0[..pages].iter_mut().enumerate() {
            let page = self.pages[index];
            // Each pass fetches what comes next: here the keys two pages on, and this page's first square of values.
            let (next, values) = (self.pages[(index + 2).min(pages - 1)].as_ptr(), page[lines].as_ptr());
            let mut scores = [[s.splat(0.0)]; R];
            for (line, (queries, keys)) in queries.iter().zip(page).enumerate() {
                accumulate(s, &mut scores, queries, [keys], |k| {
                    if COLD {
                        s.prefetch(next.wrapping_add(line).cast::<G>().wrapping_add(k).cast());
                        s.prefetch(values.wrapping_add(k).cast());
                    }
                });
            }
            for (out, [scores]) in out.iter_mut().zip(scores) {
                *out = Line(s.store(scores));
            }
        }
    }
}

/// Cuts a range of positions into pages, each with its slots.
#[inline(always)]
fn by_page(positions: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (positions.start / PAGE..positions.end.div_ceil(PAGE))
        .map(move |page| (page, positions.start.saturating_sub(page * PAGE)..PAGE.min(positions.end - page * PAGE)))
}

/// Turns the first `visible` scores of query `r` into weights, and returns the largest score and the sum of the weights.
#[inline(always)]
fn softmax<S: Simd, const R: usize>(
    s: S,
    scores: &mut [[Line; R]],
    r: usize,
    visible: usize,
    scale: f32,
) -> (f32, f32) {
    let pages = &mut scores[..visible.div_ceil(PAGE)];
    if let Some(last) = pages.get_mut(visible / PAGE) {
        last[r].0[visible % PAGE..].fill(f32::NEG_INFINITY);
    }
    let mut max = s.splat(f32::NEG_INFINITY);
    for page in &*pages {
        max = s.max(s.load(&page[r].0), max);
    }
    let max = s.largest(max);
    let mut sums = s.splat(0.0);
    for page in pages {
        let weights = math::exp_shifted(s, s.load(&page[r].0), max, scale);
        page[r] = Line(s.store(weights));
        sums = s.add(sums, weights);
    }
    (max, s.sum(sums))
}
