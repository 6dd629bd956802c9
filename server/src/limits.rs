//! How much one request may ask for. docs/api.md lists these.

use crate::error::{ApiError, ApiResult};

/// The most that a request may hold of something.
pub(crate) struct Limit {
    most: usize,
    unit: &'static str,
}

impl Limit {
    /// Refuses `field` if its `amount` is over the limit.
    pub fn check(&self, field: &str, amount: usize) -> ApiResult<()> {
        let Self { most, unit } = self;
        if amount > *most {
            return Err(ApiError::invalid(field, format!("{amount} {unit} is over the limit of {most}")));
        }
        Ok(())
    }
}

pub(crate) const BODY_BYTES: usize = 32 << 20;
pub(crate) const CHOICES_PER_PROMPT: Limit = Limit { most: 128, unit: "choices for a prompt" };
pub(crate) const CHOICES: Limit = Limit { most: 1024, unit: "choices (prompts times n)" };
pub(crate) const STOP_STRINGS: Limit = Limit { most: 64, unit: "stop strings" };
pub(crate) const STOP_STRING: Limit = Limit { most: 1024, unit: "bytes in a stop string" };
pub(crate) const TOKEN_IDS: Limit = Limit { most: 1024, unit: "token ids" };
pub(crate) const ALTERNATIVES: Limit = Limit { most: 20, unit: "alternatives for a token" };
pub(crate) const PROMPT_LOGPROBS: Limit = Limit { most: 2_000_000, unit: "prompt logprobs, alternatives included," };
pub(crate) const GRAMMAR: Limit = Limit { most: 256 << 10, unit: "bytes of schemas, patterns and choices" };
pub(crate) const LABEL: Limit = Limit { most: 1024, unit: "bytes" };

/// Tokenizing takes about a hundred times the text's size in memory, so text that cannot fit is not tokenized.
pub(crate) fn prompt_text(max_model_len: usize) -> Limit {
    Limit { most: max_model_len.saturating_mul(32).max(1 << 20), unit: "bytes of text, far more than the context," }
}
