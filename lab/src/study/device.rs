//! A device that computes nothing, and only counts the time that a cost model charges.

use std::convert::Infallible;
use std::hash::BuildHasher;
use std::time::Duration;

use rekindle_engine::CachedTokens;
use rekindle_engine::executor::{Executor, Outcome, SequenceId, Work};
use rekindle_kvcache::{Direction, Transfer};
use rustc_hash::FxBuildHasher;

use super::cost::CostModel;

/// A token depends on this many before it, so equal prompts get equal answers as they do from a model.
const MEMORY: usize = 16;

/// Copies run beside steps, and one after another in each direction.
pub(super) struct VirtualDevice {
    cost: CostModel,
    block_bytes: usize,
    pub now: Duration,
    /// Oldest first, each with the time at which it ends.
    under_way: Vec<(Duration, Transfer)>,
    /// The tokens that steps have made, each with its sequence's hit.
    pub produced: Vec<(SequenceId, u32, CachedTokens)>,
}

impl VirtualDevice {
    pub fn new(cost: CostModel, block_bytes: usize) -> Self {
        Self { cost, block_bytes, now: Duration::ZERO, under_way: Vec::new(), produced: Vec::new() }
    }

    /// When the next copy ends, if any is under way.
    pub fn next_copy_end(&self) -> Option<Duration> {
        self.under_way.iter().map(|&(end, _)| end.max(self.now)).min()
    }

    fn link_free_at(&self, direction: Direction) -> Duration {
        let latest = self.under_way.iter().rfind(|(_, transfer)| transfer.direction() == direction);
        latest.map_or(self.now, |&(end, _)| end.max(self.now))
    }
}

impl Executor for VirtualDevice {
    type Error = Infallible;

    fn now(&self) -> Duration {
        self.now
    }

    fn execute(&mut self, step: &[Work<'_>]) -> Result<Vec<Outcome>, Infallible> {
        self.now = self.now.saturating_add(self.cost.step(step));
        let outcome = |work: &Work<'_>| {
            if !work.yields_token() {
                return Outcome::Pending;
            }
            let token = FxBuildHasher.hash_one(&work.tokens[work.end.saturating_sub(MEMORY)..]) as u32;
            self.produced.push((work.id, token, work.admission.cached));
            Outcome::Next(token)
        };
        Ok(step.iter().map(outcome).collect())
    }

    fn start_transfer(&mut self, transfer: Transfer) -> Result<(), Infallible> {
        let time = self.cost.copy(transfer.copies().len() * self.block_bytes);
        self.under_way.push((self.link_free_at(transfer.direction()).saturating_add(time), transfer));
        Ok(())
    }

    fn finished_transfers(&mut self) -> Result<Vec<Transfer>, Infallible> {
        Ok(self.under_way.extract_if(.., |(end, _)| *end <= self.now).map(|(_, transfer)| transfer).collect())
    }

    fn wait_for_transfer(&mut self) -> Result<(), Infallible> {
        self.now = self.next_copy_end().unwrap_or(self.now);
        Ok(())
    }
}
