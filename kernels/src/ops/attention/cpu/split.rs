//! The arithmetic of attention: a softmax over one split, and the fold that joins splits.
//!
//! A query's state is `head_dim` weighted sums of values, then its largest score, then the sum of its weights.

use std::array::from_fn;
use std::ops::Range;

use crate::KvDtype;
use crate::cpu::{
    Bf16Group, Disjoint, F16Group, F32Group, Group, Isa, LANES, Simd, TILE_ROWS, accumulate, math, vectorized,
};
use crate::kv::{PAGE, Pages};

/// The positions in a split. Changing this changes the results' last bits.
const SPLIT: usize = 256;
const SPLIT_PAGES: usize = SPLIT / PAGE;

/// The queries of some consecutive rows of a chunk that share a KV head, ordered by row and then by head.
pub struct Queries<'a> {
    pub qkv: &'a [f32],
    pub pages: &'a Pages<'a>,
    pub blocks: &'a [u32],
    /// The query heads in a whole row.
    pub heads: usize,
    pub kv_head: usize,
    pub rows: Range<usize>,
    /// The position of the first row.
    pub start: usize,
}

/// A query, and how many of a split's positions it may see.
#[derive(Clone, Copy)]
struct Query<'a> {
    values: &'a [f32],
    visible: usize,
}

/// Aligned, so that no vector straddles two cache lines.
#[repr(align(64))]
struct Scores([[f32; SPLIT]; TILE_ROWS]);

impl Queries<'_> {
    pub fn splits(&self) -> usize {
        self.end().div_ceil(SPLIT)
    }

    /// Roughly proportional to the time that all splits take.
    pub fn cost(&self) -> usize {
        self.end() * self.count().max(TILE_ROWS)
    }

    pub fn state_len(&self) -> usize {
        self.count() * self.stride()
    }

    /// The state before any split.
    pub fn empty_state(&self) -> Vec<f32> {
        let mut states = vec![0.0; self.state_len()];
        states.chunks_mut(self.stride()).for_each(|state| state[self.head_dim()] = f32::NEG_INFINITY);
        states
    }

    /// Sets `states` to the result of this split alone, for each query that sees any of it.
    pub fn attend(&self, isa: Isa, split: usize, states: &mut [f32]) {
        match self.pages.layout.dtype {
            KvDtype::F32 => vectorized!(isa, |s| self.attend_as::<_, F32Group>(s, split, states)),
            KvDtype::F16 => vectorized!(isa, |s| self.attend_as::<_, F16Group>(s, split, states)),
            KvDtype::BF16 => vectorized!(isa, |s| self.attend_as::<_, Bf16Group>(s, split, states)),
        }
    }

    /// Joins a split's result to that of all splits before it. A query that sees none of it is left untouched.
    pub fn fold(&self, isa: Isa, split: usize, totals: &mut [f32], parts: &[f32]) {
        let states = totals.chunks_mut(self.stride()).zip(parts.chunks(self.stride())).skip(self.first_seeing(split));
        vectorized!(isa, |s| {
            for (total, part) in states {
                fold(s, total, part, self.scale());
            }
        })
    }

    /// Writes the outputs, once every split is folded in.
    ///
    /// # Safety
    /// Nothing else may use these rows and heads of `out` meanwhile.
    pub unsafe fn write(&self, totals: &[f32], out: &Disjoint<f32>) {
        let head_dim = self.head_dim();
        for (index, total) in totals.chunks(self.stride()).enumerate() {
            let (row, head) = self.locate(index);
            // SAFETY: passed on to the caller.
            let out = unsafe { out.part((row * self.heads + head) * head_dim, head_dim) };
            let inverse = 1.0 / total[head_dim + 1];
            out.iter_mut().zip(total).for_each(|(out, sum)| *out = sum * inverse);
        }
    }

    #[inline(always)]
    fn attend_as<S: Simd, G: Group>(&self, s: S, split: usize, states: &mut [f32]) {
        let first_position = split * SPLIT;
        let mut pages: [&[G]; SPLIT_PAGES] = [&[]; SPLIT_PAGES];
        for (page, position) in pages.iter_mut().zip((first_position..self.end()).step_by(PAGE)) {
            // SAFETY: attention writes no page, and by the pool's contract no copy writes to a block in use.
            *page = unsafe { self.pages.page(self.blocks, self.kv_head, position) };
            // Blocks are scattered, so the hardware cannot guess them. This also overlaps their misses in the TLB.
            page.iter().step_by(2).take(4).for_each(|group| s.prefetch(std::ptr::from_ref(group).cast()));
        }
        let mut scores = Scores([[0.0; SPLIT]; TILE_ROWS]);
        for first in (self.first_seeing(split)..self.count()).step_by(TILE_ROWS) {
            let query = |r: usize| self.query(first + r, first_position);
            let states = &mut states[first * self.stride()..];
            let mut tile = Tile { pages: &pages, scores: &mut scores.0, states, scale: self.scale() };
            match self.count() - first {
                1 => tile.attend::<S, 1>(s, from_fn(query)),
                2 => tile.attend::<S, 2>(s, from_fn(query)),
                3 => tile.attend::<S, 3>(s, from_fn(query)),
                4 => tile.attend::<S, 4>(s, from_fn(query)),
                5 => tile.attend::<S, 5>(s, from_fn(query)),
                _ => tile.attend::<S, TILE_ROWS>(s, from_fn(query)),
            }
        }
    }

    fn query(&self, index: usize, first_position: usize) -> Query<'_> {
        let (row, head) = self.locate(index);
        let offset = (row * (self.heads + 2 * self.pages.layout.kv_heads) + head) * self.head_dim();
        let position = self.start + row - self.rows.start;
        Query { values: &self.qkv[offset..][..self.head_dim()], visible: SPLIT.min(position + 1 - first_position) }
    }

    /// A query's row and head.
    fn locate(&self, index: usize) -> (usize, usize) {
        (self.rows.start + index / self.group(), self.kv_head * self.group() + index % self.group())
    }

    /// The first query whose position is not before the split.
    fn first_seeing(&self, split: usize) -> usize {
        (split * SPLIT).saturating_sub(self.start) * self.group()
    }

    fn group(&self) -> usize {
        self.heads / self.pages.layout.kv_heads
    }

    fn count(&self) -> usize {
        self.rows.len() * self.group()
    }

    fn end(&self) -> usize {
        self.start + self.rows.len()
    }

    fn head_dim(&self) -> usize {
        self.pages.layout.head_dim
    }

    fn stride(&self) -> usize {
        self.head_dim() + 2
    }

    fn scale(&self) -> f32 {
        1.0 / (self.head_dim() as f32).sqrt()
    }
}

/// A few queries on their way through one split.
struct Tile<'a, G> {
    pages: &'a [&'a [G]; SPLIT_PAGES],
    scores: &'a mut [[f32; SPLIT]; TILE_ROWS],
    states: &'a mut [f32],
    scale: f32,
}

impl<G: Group> Tile<'_, G> {
    /// The queries are in order of position, so the first sees the least and the last the most.
    #[inline(always)]
    fn attend<S: Simd, const R: usize>(&mut self, s: S, queries: [Query; R]) {
        let head_dim = queries[0].values.len();
        self.score(s, queries);
        for (r, query) in queries.iter().enumerate() {
            let (max, sum) = softmax(s, &mut self.scores[r], query.visible, self.scale);
            self.states[r * (head_dim + 2) + head_dim..][..2].copy_from_slice(&[max, sum]);
        }
        for offset in (0..head_dim).step_by(LANES) {
            // A masked value is never read, since an unwritten slot may hold NaN and even a weight of 0 would spread
            // it. So the queries go together as far as all of them see, and then each goes on alone.
            let common = queries[0].visible;
            let sums = self.weigh::<S, R>(s, [[s.splat(0.0)]; R], 0, head_dim + offset, 0..common);
            for (r, query) in queries.iter().enumerate() {
                let [[sum]] = self.weigh(s, [sums[r]], r, head_dim + offset, common..query.visible);
                self.states[r * (head_dim + 2) + offset..][..LANES].copy_from_slice(&s.store(sum));
            }
        }
    }

    /// Each score is one chain over the head's dimensions.
    #[inline(always)]
    fn score<S: Simd, const R: usize>(&mut self, s: S, queries: [Query; R]) {
        let rows = queries.map(|query| query.values);
        let pages = queries[R - 1].visible.div_ceil(PAGE);
        for (index, page) in self.pages[..pages].iter().enumerate() {
            let keys = &page[..rows[0].len()];
            // Each pass fetches what comes next: here the keys two pages on, and this page's first 16 dimensions of values.
            let (next, values) = (self.pages[(index + 2).min(pages - 1)].as_ptr(), page[keys.len()..].as_ptr());
            let scores = accumulate(s, [[s.splat(0.0)]; R], rows, [keys], |k| {
                s.prefetch(next.wrapping_add(k).cast());
                s.prefetch(values.wrapping_add(k % PAGE).cast());
            });
            for (row, [scores]) in self.scores.iter_mut().zip(scores) {
                row.as_chunks_mut().0[index] = s.store(scores);
            }
        }
    }

    /// Carries on the chains over positions, for queries `first..first + R` and the 16 dimensions at `offset` in a page.
    #[inline(always)]
    fn weigh<S: Simd, const R: usize>(
        &self,
        s: S,
        mut sums: [[S::Vector; 1]; R],
        first: usize,
        offset: usize,
        mut positions: Range<usize>,
    ) -> [[S::Vector; 1]; R] {
        while !positions.is_empty() {
            let (page, slot) = (positions.start / PAGE, positions.start % PAGE);
            let values = &self.pages[page][offset + slot..][..positions.len().min(PAGE - slot)];
            let weights = from_fn(|r| &self.scores[first + r][positions.start..]);
            sums =
                accumulate(s, sums, weights, [values], |k| s.prefetch(values.as_ptr().wrapping_add(PAGE + k).cast()));
            positions.start += values.len();
        }
        sums
    }
}

/// Turns the first `visible` scores into weights, and returns the largest score and the sum of the weights.
#[inline(always)]
fn softmax<S: Simd>(s: S, scores: &mut [f32; SPLIT], visible: usize, scale: f32) -> (f32, f32) {
    let scores = &mut scores[..visible.next_multiple_of(LANES)];
    scores[visible..].fill(f32::NEG_INFINITY);
    let max = math::max(s, scores);
    let mut sums = s.splat(0.0);
    for scores in scores.as_chunks_mut().0 {
        let weights = math::exp_shifted(s, s.load(scores), max, scale);
        *scores = s.store(weights);
        sums = s.add(sums, weights);
    }
    (max, s.sum(sums))
}

/// Brings two states to the larger of their maxima, and adds them.
#[inline(always)]
fn fold<S: Simd>(s: S, total: &mut [f32], part: &[f32], scale: f32) {
    let ((sums, total), (part_sums, part)) = (total.as_chunks_mut::<LANES>(), part.as_chunks());
    let max = if part[0] > total[0] { part[0] } else { total[0] };
    let old = math::exp_shifted(s, s.splat(total[0]), max, scale);
    let new = math::exp_shifted(s, s.splat(part[0]), max, scale);
    for (sum, part) in sums.iter_mut().zip(part_sums) {
        *sum = s.store(s.fma(s.load(part), new, s.mul(s.load(sum), old)));
    }
    total[0] = max;
    total[1] = s.store(s.fma(s.splat(part[1]), new, s.mul(s.splat(total[1]), old)))[0];
}
