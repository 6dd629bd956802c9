//! What carries out the scheduler's decisions: the model, or a stand-in for it in virtual time.

use std::time::Duration;

use rekindle_kvcache::{BlockId, Transfer};

use crate::CachedTokens;

/// Names a sequence for as long as the scheduler has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub u64);

/// When a sequence first left the queue, and what it found in the cache.
#[derive(Debug, Clone, Copy, Default)]
pub struct Admission {
    /// The executor's time.
    pub at: Duration,
    /// The prompt's cached tokens.
    pub cached: CachedTokens,
}

/// One sequence's part of a step: compute the KV of `tokens[start..end]`.
#[derive(Debug, Clone, Copy)]
pub struct Work<'a> {
    /// The sequence.
    pub id: SequenceId,
    /// The prompt, and every token generated so far.
    pub tokens: &'a [u32],
    /// The first position to compute. The blocks hold the KV of all before it.
    pub start: usize,
    /// One past the last position to compute.
    pub end: usize,
    /// The device blocks of positions `0..end`.
    pub blocks: &'a [BlockId],
    /// The same in every step of the sequence.
    pub admission: Admission,
}

impl Work<'_> {
    /// Whether this reaches the last known token, and so yields the next one.
    pub fn yields_token(&self) -> bool {
        self.end == self.tokens.len()
    }
}

/// What came of one [`Work`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// It yields no token yet.
    Pending,
    /// The sequence goes on with this token.
    Next(u32),
    /// The sequence has made its last token.
    Finished,
}

/// Computes steps and copies blocks, and keeps the time.
pub trait Executor {
    /// A failure that ends the engine.
    type Error;

    /// The time since the start.
    fn now(&self) -> Duration;

    /// Computes one step, and gives an outcome for each work, in order.
    fn execute(&mut self, step: &[Work<'_>]) -> Result<Vec<Outcome>, Self::Error>;

    /// Begins a transfer, which runs beside later steps.
    fn start_transfer(&mut self, transfer: Transfer) -> Result<(), Self::Error>;

    /// Hands back the transfers that are over, each with its failed copies noted.
    fn finished_transfers(&mut self) -> Result<Vec<Transfer>, Self::Error>;

    /// Returns once a transfer may be over, or at once if none is under way.
    fn wait_for_transfer(&mut self) -> Result<(), Self::Error>;
}
