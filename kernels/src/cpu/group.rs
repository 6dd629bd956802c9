//! The formats in which weights, keys and values are stored: always 16 values together, ready to become a vector.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::{LANES, Simd};

/// 16 values in a stored format.
pub trait Group: Pod + Send + Sync {
    /// Rounds a vector to this format.
    fn narrow<S: Simd>(s: S, vector: S::Vector) -> Self;
    /// The values, exactly.
    fn widen<S: Simd>(&self, s: S) -> S::Vector;
    /// Overwrites one lane with a lane of another group.
    fn copy_lane(&mut self, to: usize, source: &Self, from: usize);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F32Group([f32; LANES]);

impl Group for F32Group {
    #[inline(always)]
    fn narrow<S: Simd>(s: S, vector: S::Vector) -> Self {
        Self(s.store(vector))
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::Vector {
        s.load(&self.0)
    }

    #[inline(always)]
    fn copy_lane(&mut self, to: usize, source: &Self, from: usize) {
        self.0[to] = source.0[from];
    }
}

/// Saturates, because one infinite key would turn a whole sequence into NaN.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F16Group([u16; LANES]);

impl Group for F16Group {
    #[inline(always)]
    fn narrow<S: Simd>(s: S, vector: S::Vector) -> Self {
        let limit = f16::MAX.to_f32_const();
        Self(s.store_f16(s.min(s.splat(limit), s.max(s.splat(-limit), vector))))
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::Vector {
        s.load_f16(&self.0)
    }

    #[inline(always)]
    fn copy_lane(&mut self, to: usize, source: &Self, from: usize) {
        self.0[to] = source.0[from];
    }
}

/// In the order that [`Simd::load_bf16`] reads.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bf16Group([u32; LANES / 2]);

impl Group for Bf16Group {
    #[inline(always)]
    fn narrow<S: Simd>(s: S, vector: S::Vector) -> Self {
        // To the nearest, and to even on a tie. The `half` crate's conversion branches, and so is not vectorized.
        let round = |value: f32| {
            let bits = if value.is_nan() { f32::NAN.to_bits() } else { value.to_bits() };
            (bits + 0x7fff + (bits >> 16 & 1)) >> 16
        };
        let (values, mut words) = (s.store(vector), [0; LANES / 2]);
        for (i, word) in words.iter_mut().enumerate() {
            *word = round(values[i]) | round(values[i + 8]) << 16;
        }
        Self(words)
    }

    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::Vector {
        s.load_bf16(&self.0)
    }

    #[inline(always)]
    fn copy_lane(&mut self, to: usize, source: &Self, from: usize) {
        let bits = (source.0[from % 8] >> (from / 8 * 16)) & 0xffff;
        let (word, shift) = (&mut self.0[to % 8], to / 8 * 16);
        *word = (*word & !(0xffff << shift)) | bits << shift;
    }
}
