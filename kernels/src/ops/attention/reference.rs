//! Attention for one query, plainly.

/// `keys` and `values` have an entry for each position that the query may see.
pub fn attend(query: &[f64], keys: &[Vec<f64>], values: &[Vec<f64>]) -> Vec<f64> {
    let score = |key: &Vec<f64>| key.iter().zip(query).map(|(k, q)| k * q).sum::<f64>() / (query.len() as f64).sqrt();
    let max = keys.iter().map(score).fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<f64> = keys.iter().map(|key| (score(key) - max).exp()).collect();
    let total: f64 = weights.iter().sum();
    let mean = |i: usize| weights.iter().zip(values).map(|(weight, value)| weight * value[i]).sum::<f64>() / total;
    (0..query.len()).map(mean).collect()
}
