//! Rotary position embeddings: their settings in `config.json`, and the frequencies that follow.

use std::f64::consts::TAU;

use serde::Deserialize;

use crate::error::{ModelError, Result};

/// How a head's dimensions rotate with the position.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Rope {
    pub theta: f64,
    pub scaling: Scaling,
}

/// Both schemes stretch the slow rotations by `factor`, keep the fast ones, and blend those in between. They tell
/// them apart by the turns that each makes over the `trained` context.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Scaling {
    None,
    Yarn { factor: f64, trained: f64, slow_turns: f64, fast_turns: f64, truncate: bool, magnitude: f64 },
    Llama3 { factor: f64, trained: f64, slow_turns: f64, fast_turns: f64 },
}

/// `rope_parameters`, or `rope_scaling` in older files. An unknown key might change the result, so it is refused.
#[derive(Default, Deserialize)]
pub(crate) struct RopeSettings {
    rope_type: Option<String>,
    r#type: Option<String>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    #[serde(flatten)]
    unknown: serde_json::Map<String, serde_json::Value>,
}

impl RopeSettings {
    pub fn resolve(&self, theta: f64, max_positions: usize) -> Result<Rope> {
        let trained = || {
            above(
                0.0,
                "original_max_position_embeddings",
                self.original_max_position_embeddings.or(Some(max_positions as f64)),
            )
        };
        let scaling = match self.rope_type.as_deref().or(self.r#type.as_deref()) {
            None if self.factor.is_some() => {
                return Err(ModelError::Invalid("the RoPE scaling needs a rope_type".into()));
            }
            None | Some("default") => Scaling::None,
            Some("yarn") => self.yarn(trained()?)?,
            Some("llama3") => self.llama3(trained()?)?,
            Some(other) => {
                let remedy = "Rekindle has default, yarn and llama3";
                return Err(ModelError::unsupported(format!("RoPE of type {other:?}"), remedy));
            }
        };
        // Old YaRN checkpoints record that they were `finetuned`, which changes no frequency.
        if let Some(key) = self.unknown.keys().find(|&key| key != "finetuned") {
            let remedy = "check its spelling, or restate the RoPE settings without it in --hf-overrides";
            return Err(ModelError::unsupported(format!("the RoPE setting {key:?}"), remedy));
        }
        Ok(Rope { theta: above(1.0, "rope_theta", Some(theta))?, scaling })
    }

    fn factor(&self) -> Result<f64> {
        let factor = self.factor.filter(|&factor| factor >= 1.0);
        factor.ok_or_else(|| ModelError::Invalid("the RoPE scaling needs a factor of 1 or more".into()))
    }

    fn yarn(&self, trained: f64) -> Result<Scaling> {
        let factor = self.factor()?;
        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.ln();
        let derived = match (self.mscale, self.mscale_all_dim) {
            (Some(rotary), Some(all)) if rotary != 0.0 && all != 0.0 => gain(rotary) / gain(all),
            _ => gain(1.0),
        };
        let slow_turns = above(0.0, "beta_slow", self.beta_slow.or(Some(1.0)))?;
        Ok(Scaling::Yarn {
            factor,
            trained,
            slow_turns,
            fast_turns: above(slow_turns, "beta_fast", self.beta_fast.or(Some(32.0)))?,
            truncate: self.truncate.unwrap_or(true),
            magnitude: above(0.0, "attention_factor", self.attention_factor.or(Some(derived)))?,
        })
    }

    fn llama3(&self, trained: f64) -> Result<Scaling> {
        let slow_turns = above(0.0, "low_freq_factor", self.low_freq_factor)?;
        let fast_turns = above(slow_turns, "high_freq_factor", self.high_freq_factor)?;
        Ok(Scaling::Llama3 { factor: self.factor()?, trained, slow_turns, fast_turns })
    }
}

fn above(bound: f64, key: &str, value: Option<f64>) -> Result<f64> {
    let value = value.filter(|&value| value > bound);
    value.ok_or_else(|| ModelError::Invalid(format!("the RoPE setting {key} must be a number above {bound}")))
}

impl Rope {
    /// The longest context. As in vLLM, YaRN sets it and `max_position_embeddings` then has no say.
    pub fn context(&self, max_position_embeddings: usize) -> usize {
        match self.scaling {
            Scaling::Yarn { factor, trained, .. } => (trained * factor) as usize,
            Scaling::None | Scaling::Llama3 { .. } => max_position_embeddings,
        }
    }

    /// What both the cosines and the sines are multiplied by.
    pub fn magnitude(&self) -> f32 {
        match self.scaling {
            Scaling::Yarn { magnitude, .. } => magnitude as f32,
            Scaling::None | Scaling::Llama3 { .. } => 1.0,
        }
    }

    /// Radians per position, for each pair of a head's dimensions.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        (0..head_dim / 2).map(|pair| self.frequency(pair as f64, head_dim as f64) as f32).collect()
    }

    fn frequency(&self, pair: f64, head_dim: f64) -> f64 {
        let plain = self.theta.powf(-2.0 * pair / head_dim);
        let (factor, stretched_share) = match self.scaling {
            Scaling::None => return plain,
            Scaling::Llama3 { factor, trained, slow_turns, fast_turns } => {
                (factor, (fast_turns - trained * plain / TAU) / (fast_turns - slow_turns))
            }
            Scaling::Yarn { factor, trained, slow_turns, fast_turns, truncate, .. } => {
                let pair_making = |turns: f64| head_dim / 2.0 * (trained / (turns * TAU)).log(self.theta);
                let (first, last) = (pair_making(fast_turns), pair_making(slow_turns));
                let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(head_dim - 1.0));
                (factor, (pair - first) / (last - first).max(1e-3))
            }
        };
        let share = stretched_share.clamp(0.0, 1.0);
        plain * (1.0 - share + share / factor)
    }
}
