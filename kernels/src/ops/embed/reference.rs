//! The lookup, plainly.

pub fn embed(table: &[f32], width: usize, token: u32) -> Vec<f64> {
    table[token as usize * width..][..width].iter().map(|&value| value.into()).collect()
}
