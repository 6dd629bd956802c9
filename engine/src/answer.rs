//! One request's answer as it grows: from logits to tokens, text and the reason to end.

use std::ops::Range;

use rekindle_models::{Detokenizer, Model, Prediction};

use crate::executor::Work;
use crate::grammar::Guide;
use crate::sampler::{Mask, Sampler};
use crate::stop_strings::StopStrings;
use crate::{CachedTokens, Finish, LogitsDigest, PromptReport, ReportOptions, Request, Token, TokenLogprobs};

pub(crate) struct Answer {
    sampler: Sampler,
    guide: Option<Guide>,
    detokenizer: Detokenizer,
    stop_strings: StopStrings,
    /// The request's stop tokens and, unless it ignores them, the model's end-of-sequence tokens; sorted.
    enders: Vec<u32>,
    eos: Vec<u32>,
    include_ender_text: bool,
    report: ReportOptions,
    prompt_len: usize,
    min_len: usize,
    max_len: usize,
    prompt_logprobs: Vec<TokenLogprobs>,
}

impl Answer {
    /// The request must be valid.
    pub fn new(request: &Request, model: &Model, max_model_len: usize, fallback_seed: u64) -> Self {
        let Request { prompt, sampling, stop, report, .. } = request;
        let eos = if stop.ignore_eos { Vec::new() } else { model.generation.eos_token_ids.clone() };
        let mut enders = [&stop.token_ids[..], &eos].concat();
        enders.retain(|&id| (id as usize) < model.config.vocab_size);
        enders.sort_unstable();
        enders.dedup();
        Self {
            sampler: Sampler::new(sampling.clone(), prompt, fallback_seed),
            guide: request.grammar.as_ref().map(|grammar| Guide::new(grammar, model)),
            detokenizer: Detokenizer::new(model.tokenizer.clone(), prompt, report.skip_special_tokens),
            stop_strings: StopStrings::new(stop.strings.clone(), stop.include_in_output),
            enders,
            eos,
            include_ender_text: stop.include_in_output,
            report: report.clone(),
            prompt_len: prompt.len(),
            min_len: prompt.len().saturating_add(stop.min_tokens),
            max_len: prompt.len().saturating_add(stop.max_tokens.unwrap_or(usize::MAX)).min(max_model_len),
            prompt_logprobs: Vec::new(),
        }
    }

    pub fn prompt_len(&self) -> usize {
        self.prompt_len
    }

    /// The length, with the prompt, at which the answer ends at the latest.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// The positions of `work` whose logits go to [`score`](Self::score). None is scored twice after a preemption.
    pub fn positions_to_score(&self, work: &Work<'_>) -> Range<usize> {
        match self.report.prompt_logprobs {
            Some(_) => work.start.max(self.prompt_logprobs.len())..work.end.min(self.prompt_len - 1),
            None => 0..0,
        }
    }

    /// Records how likely the logits found the prompt's `next` token.
    pub fn score(&mut self, logits: &[f32], next: u32) {
        self.prompt_logprobs.push(TokenLogprobs::of(logits, next, self.report.prompt_logprobs.unwrap_or(0)));
    }

    pub fn take_prompt_report(&mut self, cached: CachedTokens) -> PromptReport {
        let logprobs = self.report.prompt_logprobs.take().map(|_| std::mem::take(&mut self.prompt_logprobs));
        PromptReport { cached, logprobs }
    }

    /// Whether the token at `position` takes the whole row of logits, or only the device's argmax.
    pub fn needs_logits(&self, position: usize) -> bool {
        let is_reported = self.report.logprobs.is_some() || self.report.logits_digests;
        let bans_tokens = self.guide.is_some() || (position < self.min_len && !self.enders.is_empty());
        is_reported || bans_tokens || !self.sampler.is_plain_argmax()
    }

    /// Makes the token that stands at `position`.
    pub fn next_token(&mut self, prediction: Prediction<'_>, position: usize) -> Token {
        let (id, logprobs, logits_digest) = match prediction {
            Prediction::Argmax(id) => (id, None, None),
            Prediction::Logits(logits) => {
                let banned = if position < self.min_len { &self.enders[..] } else { &[] };
                let mask = self.guide.as_mut().map_or(Mask::Except(banned), |guide| Mask::Only(guide.allowed(banned)));
                let id = self.sampler.sample(logits, &mask, position);
                let logprobs = self.report.logprobs.map(|count| TokenLogprobs::of(logits, id, count));
                (id, logprobs, self.report.logits_digests.then(|| LogitsDigest::of(logits)))
            }
        };
        let (text, finish) = match self.guide.as_mut().map_or(Ok(()), |guide| guide.advance(id)) {
            Ok(()) => self.append(id, position),
            Err(error) => (self.stop_strings.flush(), Some(Finish::GrammarFailed(error))),
        };
        Token { id, text, logprobs, logits_digest, finish }
    }

    fn append(&mut self, id: u32, position: usize) -> (String, Option<Finish>) {
        // A grammar can force one of these tokens before `min_len`, and then it ends nothing.
        let is_ender = position >= self.min_len && self.enders.binary_search(&id).is_ok();
        let finish = match is_ender {
            true if self.eos.contains(&id) => Some(Finish::EndOfSequence),
            true => Some(Finish::StopToken(id)),
            false => (position + 1 == self.max_len).then_some(Finish::Length),
        };
        let mut decoded = if is_ender && !self.include_ender_text { String::new() } else { self.detokenizer.push(id) };
        if finish.is_some() {
            decoded += &self.detokenizer.finish();
        }
        match self.stop_strings.push(&decoded, position >= self.min_len) {
            (text, Some(stop)) => (text, Some(Finish::StopString(stop))),
            (text, None) if finish.is_some() => (text + &self.stop_strings.flush(), finish),
            (text, None) => (text, None),
        }
    }
}
