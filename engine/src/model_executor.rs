//! The executor that runs the model.

use std::time::{Duration, Instant};

use rekindle_kernels::{Chunk, KvPool};
use rekindle_kvcache::Transfer;
use rekindle_models::{Decoder, Prediction, Readout};
use rustc_hash::FxHashMap;

use crate::answer::Answer;
use crate::executor::{Admission, Executor, Outcome, SequenceId, Work};
use crate::sampler::Scratch;
use crate::transfers::{TransferStats, Transfers};
use crate::{EngineError, PromptReport, Token};

/// A token that a step made, on its way to the caller.
pub(crate) struct Produced {
    pub id: SequenceId,
    pub admission: Admission,
    /// Comes with the first token.
    pub prompt: Option<PromptReport>,
    pub token: Token,
}

pub(crate) struct ModelExecutor {
    decoder: Decoder,
    transfers: Transfers,
    pool: KvPool,
    answers: FxHashMap<SequenceId, Answer>,
    produced: Vec<Produced>,
    scratch: Scratch,
    started: Instant,
}

impl ModelExecutor {
    pub fn new(decoder: Decoder, pool: KvPool, transfers: Transfers) -> Self {
        let (answers, produced, scratch) = Default::default();
        Self { decoder, transfers, pool, answers, produced, scratch, started: Instant::now() }
    }

    /// Every sequence is opened before its first step. It is closed when it finishes.
    pub fn open(&mut self, id: SequenceId, answer: Answer) {
        self.answers.insert(id, answer);
    }

    pub fn close(&mut self, id: SequenceId) {
        self.answers.remove(&id);
    }

    pub fn take_produced(&mut self) -> Vec<Produced> {
        std::mem::take(&mut self.produced)
    }

    pub fn transfer_stats(&self) -> TransferStats {
        self.transfers.stats()
    }

    /// An instant on the executor's clock.
    pub fn time_of(&self, instant: Instant) -> Duration {
        instant.saturating_duration_since(self.started)
    }

    /// The rows that the output head must run on, each with the index of its work and its position.
    fn readouts(&self, step: &[Work<'_>]) -> (Vec<Readout>, Vec<(usize, usize)>) {
        let mut wanted = Vec::new();
        let mut first_row = 0;
        for (index, work) in step.iter().enumerate() {
            let answer = &self.answers[&work.id];
            let scored = answer.positions_to_score(work).map(|position| (position, true));
            let sampled = work.yields_token().then(|| (work.end - 1, answer.needs_logits(work.end)));
            for (position, logits) in scored.chain(sampled) {
                wanted.push((Readout { row: first_row + position - work.start, logits }, (index, position)));
            }
            first_row += work.end - work.start;
        }
        wanted.into_iter().unzip()
    }
}

fn chunk<'a>(work: &Work<'a>) -> Chunk<'a> {
    Chunk { tokens: &work.tokens[work.start..work.end], start: work.start, blocks: bytemuck::cast_slice(work.blocks) }
}

impl Executor for ModelExecutor {
    type Error = EngineError;

    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn execute(&mut self, step: &[Work<'_>]) -> Result<Vec<Outcome>, EngineError> {
        let chunks: Vec<_> = step.iter().map(chunk).collect();
        let (readouts, places) = self.readouts(step);
        let mut outcomes = vec![Outcome::Pending; step.len()];
        let mut read = |readout: usize, prediction: Prediction<'_>| {
            let (index, position) = places[readout];
            let Work { id, tokens, admission, .. } = step[index];
            let answer = self.answers.get_mut(&id).expect("the sequence is open");
            if let (Some(&next), Prediction::Logits(logits)) = (tokens.get(position + 1), &prediction) {
                return answer.score(logits, next);
            }
            let prompt = (tokens.len() == answer.prompt_len()).then(|| answer.take_prompt_report(admission.cached));
            let token = answer.next_token(prediction, tokens.len(), &mut self.scratch);
            outcomes[index] = if token.finish.is_some() { Outcome::Finished } else { Outcome::Next(token.id) };
            if token.finish.is_some() {
                self.answers.remove(&id);
            }
            self.produced.push(Produced { id, admission, prompt, token });
        };
        self.decoder.run(&self.pool, &chunks, &readouts, &mut read).map_err(EngineError::new)?;
        Ok(outcomes)
    }

    fn start_transfer(&mut self, transfer: Transfer) -> Result<(), EngineError> {
        Ok(self.transfers.start(&mut self.pool, transfer)?)
    }

    fn finished_transfers(&mut self) -> Result<Vec<Transfer>, EngineError> {
        Ok(self.transfers.take_finished(&mut self.pool)?)
    }

    fn wait_for_transfer(&mut self) -> Result<(), EngineError> {
        self.transfers.wait_for_oldest();
        Ok(())
    }
}
