//! Plain Rust, which defines what the other instruction sets must compute.

use std::array::from_fn;

use half::f16;

use super::{LANES, Simd};

#[derive(Debug, Clone, Copy)]
pub struct Portable;

type Vector = [f32; LANES];

impl Simd for Portable {
    type Vector = Vector;

    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    fn splat(self, value: f32) -> Vector {
        [value; LANES]
    }

    fn load(self, values: &[f32; LANES]) -> Vector {
        *values
    }

    fn store(self, vector: Vector) -> [f32; LANES] {
        vector
    }

    fn load_f16(self, bits: &[u16; LANES]) -> Vector {
        bits.map(|bits| f16::from_bits(bits).to_f32_const())
    }

    fn store_f16(self, vector: Vector) -> [u16; LANES] {
        vector.map(|value| f16::from_f32_const(value).to_bits())
    }

    fn load_bf16(self, words: &[u32; LANES / 2]) -> Vector {
        from_fn(|i| f32::from_bits(if i < 8 { words[i] << 16 } else { words[i - 8] & 0xffff_0000 }))
    }

    fn add(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] + b[i])
    }

    fn sub(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] - b[i])
    }

    fn mul(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] * b[i])
    }

    fn div(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] / b[i])
    }

    // Out of line, since each lane may be a library call and inlining those makes the build slow.
    #[inline(never)]
    fn fma(self, a: Vector, b: Vector, c: Vector) -> Vector {
        from_fn(|i| a[i].mul_add(b[i], c[i]))
    }

    fn max(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    fn min(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    fn zero_if_less(self, a: Vector, b: Vector, value: Vector) -> Vector {
        from_fn(|i| if a[i] < b[i] { 0.0 } else { value[i] })
    }

    fn shift_to_exponent(self, a: Vector) -> Vector {
        a.map(|lane| f32::from_bits(lane.to_bits() << 23))
    }
}
