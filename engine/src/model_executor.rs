//! The executor that runs the model.

use std::time::{Duration, Instant};

use rekindle_kernels::{Backend, Chunk, KvPool};
use rekindle_kvcache::Transfer;
use rekindle_models::{Decoder, Prediction, Readout};
use rustc_hash::FxHashMap;

use crate::answer::Answer;
use crate::executor::{Admission, Executor, Outcome, SequenceId, Work};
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

/// Where the time of steps went.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct ComputeTimes {
    pub model: Duration,
    /// From logits to tokens, text and logprobs.
    pub sample: Duration,
}

pub(crate) struct ModelExecutor {
    backend: Backend,
    decoder: Decoder,
    transfers: Transfers,
    pool: KvPool,
    answers: FxHashMap<SequenceId, Answer>,
    produced: Vec<Produced>,
    times: ComputeTimes,
    started: Instant,
}

/// One sequence's part in reading a step's results. Turns share nothing, so they are taken side by side.
struct Turn<'a> {
    work: Work<'a>,
    answer: Answer,
    /// The positions whose predictions it wants, each with the index of its readout.
    wanted: Vec<(usize, usize)>,
    produced: Option<Produced>,
}

impl Turn<'_> {
    /// Reads what is its own among the predictions of the readouts from `first` on.
    fn read(&mut self, first: usize, predictions: &[Prediction<'_>]) {
        let Work { id, tokens, admission, .. } = self.work;
        for &(position, readout) in &self.wanted {
            let Some(&prediction) = readout.checked_sub(first).and_then(|index| predictions.get(index)) else {
                continue;
            };
            if let (Some(&next), Prediction::Logits(logits)) = (tokens.get(position + 1), prediction) {
                self.answer.score(logits, next);
            } else {
                let is_first = tokens.len() == self.answer.prompt_len();
                let prompt = is_first.then(|| self.answer.take_prompt_report(admission.cached));
                let token = self.answer.next_token(prediction, tokens.len());
                self.produced = Some(Produced { id, admission, prompt, token });
            }
        }
    }
}

impl ModelExecutor {
    pub fn new(backend: Backend, decoder: Decoder, pool: KvPool, transfers: Transfers) -> Self {
        let (answers, produced, times) = Default::default();
        Self { backend, decoder, transfers, pool, answers, produced, times, started: Instant::now() }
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

    /// The times since the last call.
    pub fn take_times(&mut self) -> ComputeTimes {
        std::mem::take(&mut self.times)
    }

    pub fn transfer_stats(&self) -> TransferStats {
        self.transfers.stats()
    }

    /// An instant on the executor's clock.
    pub fn time_of(&self, instant: Instant) -> Duration {
        instant.saturating_duration_since(self.started)
    }

    /// A turn for each work, and the rows that the output head must run on for them.
    fn begin_turns<'a>(&mut self, step: &[Work<'a>]) -> (Vec<Turn<'a>>, Vec<Readout>) {
        let (mut turns, mut readouts, mut first_row) = (Vec::new(), Vec::new(), 0);
        for &work in step {
            let answer = self.answers.remove(&work.id).expect("the sequence is open");
            let scored = answer.positions_to_score(&work).map(|position| (position, true));
            let sampled = work.yields_token().then(|| (work.end - 1, answer.needs_logits(work.end)));
            let mut wanted = Vec::new();
            for (position, logits) in scored.chain(sampled) {
                wanted.push((position, readouts.len()));
                readouts.push(Readout { row: first_row + position - work.start, logits });
            }
            turns.push(Turn { work, answer, wanted, produced: None });
            first_row += work.end - work.start;
        }
        (turns, readouts)
    }

    fn end_turn(&mut self, Turn { work, answer, produced, .. }: Turn<'_>) -> Outcome {
        let outcome = match &produced {
            None => Outcome::Pending,
            Some(Produced { token, .. }) if token.finish.is_some() => Outcome::Finished,
            Some(Produced { token, .. }) => Outcome::Next(token.id),
        };
        if outcome != Outcome::Finished {
            self.answers.insert(work.id, answer);
        }
        self.produced.extend(produced);
        outcome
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
        let (mut turns, readouts) = self.begin_turns(step);
        let (began, mut sampling) = (Instant::now(), Duration::ZERO);
        let mut read = |first: usize, predictions: &[Prediction<'_>]| {
            let began = Instant::now();
            // Tokens that the device has chosen leave too little work to wake a thread for.
            if predictions.iter().all(|prediction| matches!(prediction, Prediction::Argmax(_))) {
                turns.iter_mut().for_each(|turn| turn.read(first, predictions));
            } else {
                self.backend.for_each(&mut turns, |turn| turn.read(first, predictions));
            }
            sampling += began.elapsed();
        };
        self.decoder.run(&self.pool, &chunks, &readouts, &mut read).map_err(EngineError::new)?;
        self.times.model += began.elapsed() - sampling;
        self.times.sample += sampling;
        Ok(turns.into_iter().map(|turn| self.end_turn(turn)).collect())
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
