//! What the writers of chat and text choices have in common.

use std::mem;

use rekindle_engine::{Event, Finish, PromptReport, Token};
use serde::Serialize;
use serde_json::Value;

use crate::logprobs::PromptLogprobs;
use crate::options::Options;

/// Whether a choice is sent in pieces.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Whole,
    Chunk,
}

/// Gathers one choice's events in the wire format of a route.
pub(crate) trait Writer: Send + 'static {
    /// What replies' ids start with.
    const ID_PREFIX: &str;
    /// The request field that the prompt came from.
    const PROMPT_FIELD: &str;
    type Choice: Serialize;

    /// The reply's `object`.
    fn object(form: Form) -> &'static str;

    fn write_prompt(&mut self, report: PromptReport);

    fn write_token(&mut self, token: Token);

    /// Whether enough has gathered for a chunk.
    fn has_news(&self) -> bool;

    /// What has gathered since the last call: the choice, and the fields that stand beside the list of choices.
    fn take(&mut self, form: Form) -> (Self::Choice, PromptFields);

    /// False if only the prompt was asked for.
    fn wants_tokens(&self) -> bool {
        true
    }

    fn write(&mut self, event: Event) {
        match event {
            Event::Prompt(report) => self.write_prompt(report),
            Event::Token(token) => self.write_token(token),
            _ => {}
        }
    }
}

/// vLLM's fields about the prompt. A text completion has them in each choice, and a chat completion has them once.
#[derive(Default, Serialize)]
pub(crate) struct PromptFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<PromptLogprobs>,
}

impl PromptFields {
    pub fn new(options: &Options, prompt: &[u32]) -> Self {
        Self { prompt_token_ids: options.return_token_ids.then(|| prompt.to_vec()), prompt_logprobs: None }
    }
}

/// The fields about generated tokens that every choice has.
#[derive(Serialize)]
pub(crate) struct TokenFields {
    pub finish_reason: Option<FinishReason>,
    /// The stop string or the stop token's id.
    stop_reason: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logits_digests: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

impl TokenFields {
    pub fn new(options: &Options) -> Self {
        Self {
            finish_reason: None,
            stop_reason: Value::Null,
            token_ids: options.return_token_ids.then(Vec::new),
            logits_digests: options.return_logits_digests.then(Vec::new),
        }
    }

    pub fn push(&mut self, token: &Token) {
        if let Some(ids) = &mut self.token_ids {
            ids.push(token.id);
        }
        if let Some(digests) = &mut self.logits_digests {
            digests.extend(token.logits_digest.map(|digest| digest.to_string()));
        }
        (self.finish_reason, self.stop_reason) = match &token.finish {
            None => (None, Value::Null),
            Some(Finish::Length) => (Some(FinishReason::Length), Value::Null),
            Some(Finish::StopToken(id)) => (Some(FinishReason::Stop), (*id).into()),
            Some(Finish::StopString(stop)) => (Some(FinishReason::Stop), stop.as_str().into()),
            Some(_) => (Some(FinishReason::Stop), Value::Null),
        };
    }

    pub fn has_news(&self) -> bool {
        self.finish_reason.is_some()
            || self.token_ids.as_ref().is_some_and(|ids| !ids.is_empty())
            || self.logits_digests.as_ref().is_some_and(|digests| !digests.is_empty())
    }

    pub fn take(&mut self) -> Self {
        Self {
            finish_reason: self.finish_reason.take(),
            stop_reason: self.stop_reason.take(),
            token_ids: self.token_ids.as_mut().map(mem::take),
            logits_digests: self.logits_digests.as_mut().map(mem::take),
        }
    }
}
