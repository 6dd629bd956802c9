//! One choice of a text completion.

use std::mem;

use rekindle_engine::{PromptReport, Request, Token};
use serde::Serialize;

use super::writer::{FinishReason, Form, PromptFields, TokenFields, Writer};
use crate::logprobs::{Speller, TextLogprobs};
use crate::options::Options;

#[derive(Serialize)]
pub(crate) struct TextChoice {
    index: usize,
    text: String,
    logprobs: Option<TextLogprobs>,
    #[serde(flatten)]
    tokens: TokenFields,
    #[serde(flatten)]
    prompt: PromptFields,
}

pub(crate) struct TextWriter {
    gathered: TextChoice,
    speller: Speller,
    /// The prompt's first token, which has no logprob, if the prompt is echoed.
    echo_from: Option<u32>,
    wants_prompt_logprobs: bool,
    wants_tokens: bool,
}

impl TextWriter {
    /// `echo` is the prompt's text, if the choice opens with it.
    pub fn new(index: usize, options: &Options, request: &Request, speller: Speller, echo: Option<&str>) -> Self {
        let gathered = TextChoice {
            index,
            text: echo.unwrap_or_default().to_owned(),
            logprobs: request.report.logprobs.map(TextLogprobs::new),
            tokens: TokenFields::new(options),
            prompt: PromptFields::new(options, &request.prompt),
        };
        Self {
            gathered,
            speller,
            echo_from: echo.and(request.prompt.first().copied()),
            wants_prompt_logprobs: options.prompt_logprobs.is_some(),
            wants_tokens: options.max_tokens != Some(0),
        }
    }
}

impl Writer for TextWriter {
    const ID_PREFIX: &str = "cmpl";
    const PROMPT_FIELD: &str = "prompt";
    type Choice = TextChoice;

    fn object(_: Form) -> &'static str {
        "text_completion"
    }

    fn write_prompt(&mut self, report: PromptReport) {
        let positions = report.logprobs.unwrap_or_default();
        if let (Some(first), Some(logprobs)) = (self.echo_from, &mut self.gathered.logprobs) {
            logprobs.push_unscored(&self.speller, first);
            positions.iter().for_each(|position| logprobs.push(&self.speller, position));
        }
        self.gathered.prompt.prompt_logprobs = self.wants_prompt_logprobs.then(|| self.speller.prompt(positions));
    }

    fn write_token(&mut self, token: Token) {
        if !self.wants_tokens {
            self.gathered.tokens.finish_reason = Some(FinishReason::Length);
            return;
        }
        self.gathered.text.push_str(&token.text);
        self.gathered.tokens.push(&token);
        if let (Some(logprobs), Some(position)) = (&mut self.gathered.logprobs, &token.logprobs) {
            logprobs.push(&self.speller, position);
        }
    }

    fn has_news(&self) -> bool {
        let TextChoice { text, logprobs, tokens, .. } = &self.gathered;
        !text.is_empty() || tokens.has_news() || logprobs.as_ref().is_some_and(|logprobs| !logprobs.is_empty())
    }

    fn take(&mut self, _: Form) -> (TextChoice, PromptFields) {
        let TextChoice { index, text, logprobs, tokens, prompt } = &mut self.gathered;
        let logprobs = logprobs.as_mut().map(TextLogprobs::take);
        let choice = TextChoice {
            index: *index,
            text: mem::take(text),
            logprobs,
            tokens: tokens.take(),
            prompt: mem::take(prompt),
        };
        (choice, PromptFields::default())
    }

    fn wants_tokens(&self) -> bool {
        self.wants_tokens
    }
}
