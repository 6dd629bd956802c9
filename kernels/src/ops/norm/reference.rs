//! RMS norm, plainly.

pub fn rms_norm(row: &[f32], weight: &[f32], eps: f32) -> Vec<f64> {
    let mean_square = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / row.len() as f64;
    let root = (mean_square + f64::from(eps)).sqrt();
    row.iter().zip(weight).map(|(&value, &weight)| f64::from(value) / root * f64::from(weight)).collect()
}
