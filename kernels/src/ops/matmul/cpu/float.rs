//! 16-bit weights: an output is one chain of fused multiply-adds over the inputs in order.

use std::array::from_fn;
use std::marker::PhantomData;

use super::{Product, Sums, prefetch_distance};
use crate::cpu::{Group, Simd, accumulate};
use crate::weight::Panels;

pub struct Float<'a, G> {
    panels: &'a Panels,
    x: &'a [f32],
    inputs: usize,
    format: PhantomData<G>,
}

impl<'a, G> Float<'a, G> {
    pub fn new(panels: &'a Panels, x: &'a [f32], inputs: usize) -> Self {
        Self { panels, x, inputs, format: PhantomData }
    }
}

impl<G: Group> Product for Float<'_, G> {
    #[inline(always)]
    fn sums<S: Simd, const R: usize, const P: usize>(&self, s: S, first: usize, panels: [usize; P]) -> Sums<S, R, P> {
        let rows = from_fn(|r| &self.x[(first + r) * self.inputs..]);
        let panels = panels.map(|index| self.panels.panel::<G>(index));
        let ahead = prefetch_distance(P) / size_of::<G>();
        accumulate(s, [[s.splat(0.0); P]; R], rows, panels, |k| {
            panels.iter().for_each(|panel| s.prefetch(panel.as_ptr().wrapping_add(k + ahead).cast()));
        })
    }
}
