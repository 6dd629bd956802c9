//! Counting a request's tokens, for its reply and for its line in the log.

use std::time::{Duration, Instant};

use rekindle_engine::CachedTokens;
use serde::Serialize;

use crate::access::Arrival;
use crate::error::ApiResult;

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub(crate) struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
struct PromptDetails {
    cached_tokens: usize,
    device_cached_tokens: usize,
    host_cached_tokens: usize,
}

/// How a request ended.
#[derive(Debug, Clone, Copy)]
enum Outcome {
    Finished,
    Failed,
    /// Its client left, or a shutdown cut it off.
    Abandoned,
}

/// A request's running count. It writes the log line when dropped, so a request that is abandoned has one too.
pub(crate) struct Meter {
    id: String,
    arrived: Instant,
    first_token: Option<Duration>,
    pub usage: Usage,
    outcome: Outcome,
}

impl Meter {
    pub fn new(arrival: Arrival, prompt_tokens: usize) -> Self {
        let usage = Usage { prompt_tokens, total_tokens: prompt_tokens, ..Usage::default() };
        Self { id: arrival.id, arrived: arrival.time, first_token: None, usage, outcome: Outcome::Abandoned }
    }

    pub fn count_cached(&mut self, cached: CachedTokens) {
        let details = &mut self.usage.prompt_tokens_details;
        details.cached_tokens += cached.total();
        details.device_cached_tokens += cached.device;
        details.host_cached_tokens += cached.host;
    }

    pub fn count_token(&mut self) {
        self.first_token.get_or_insert_with(|| self.arrived.elapsed());
        self.usage.completion_tokens += 1;
        self.usage.total_tokens += 1;
    }

    pub fn finish(&mut self) {
        self.outcome = Outcome::Finished;
    }

    /// Passes on a result. If it is an error, the request has failed.
    pub fn note<T>(&mut self, result: ApiResult<T>) -> ApiResult<T> {
        result.inspect_err(|_| self.outcome = Outcome::Failed)
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let Usage { prompt_tokens, completion_tokens, prompt_tokens_details: details, .. } = self.usage;
        tracing::info!(
            id = self.id,
            prompt_tokens,
            device_cached = details.device_cached_tokens,
            host_cached = details.host_cached_tokens,
            completion_tokens,
            first_token_ms = self.first_token.map(|time| time.as_millis()),
            total_ms = self.arrived.elapsed().as_millis(),
            "{}",
            match self.outcome {
                Outcome::Finished => "finished",
                Outcome::Failed => "failed",
                Outcome::Abandoned => "abandoned",
            }
        );
    }
}
