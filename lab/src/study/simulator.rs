//! Plays a workload in virtual time: the real scheduler and cache, over a device that only counts time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::convert::Infallible;
use std::hash::BuildHasher;
use std::time::Duration;

use rekindle_engine::CachedTokens;
use rekindle_engine::executor::{Executor, Outcome, SequenceId, Work};
use rekindle_engine::scheduler::{Progress, Scheduler, Sequence};
use rekindle_kvcache::{Direction, TierStats, Transfer};
use rustc_hash::FxBuildHasher;

use super::cost::CostModel;
use super::run::{Run, Served};
use crate::driver::Occupancy;
use crate::workload::{Lexicon, Workload};
use crate::{Interrupt, LabError};

/// A token depends on this many before it, so equal prompts get equal answers as they do from a model.
const MEMORY: usize = 16;
/// The tiers are read at most this often, and ever less often in a long run.
const SAMPLE_EVERY_S: f64 = 0.1;

/// Copies run beside steps, and one after another in each direction.
struct VirtualDevice {
    cost: CostModel,
    block_bytes: usize,
    now: Duration,
    /// Oldest first, each with the time at which it ends.
    under_way: Vec<(Duration, Transfer)>,
    produced: Vec<(SequenceId, u32, CachedTokens)>,
}

impl VirtualDevice {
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

    /// Like the engine, it waits for the oldest.
    fn wait_for_transfer(&mut self) -> Result<(), Infallible> {
        self.now = self.under_way.first().map_or(self.now, |&(end, _)| end.max(self.now));
        Ok(())
    }
}

/// Where a conversation stands. Its index is also its sequence's id, since it has one turn open at a time.
#[derive(Clone, Default)]
struct Position {
    turn: usize,
    /// The turn's prompt, and its answer so far.
    tokens: Vec<u32>,
    prompt_tokens: usize,
    sent: Duration,
    first_token: Duration,
}

/// Is told each turn's conversation, its index there and its prompt, when its first token is made.
pub(super) type Observer<'a> = &'a mut dyn FnMut(usize, usize, &[u32]);

pub(super) struct Simulator<'a> {
    workload: &'a Workload,
    lexicon: &'a Lexicon,
    scheduler: Scheduler,
    device: VirtualDevice,
    positions: Vec<Position>,
    /// The conversations whose next turn has yet to leave, and when it does.
    due: BinaryHeap<Reverse<(Duration, usize)>>,
    served: Vec<Served>,
    occupancy: Vec<Occupancy>,
}

impl<'a> Simulator<'a> {
    pub fn new(
        workload: &'a Workload,
        lexicon: &'a Lexicon,
        scheduler: Scheduler,
        cost: CostModel,
        block_bytes: usize,
    ) -> Self {
        let conversations = workload.conversations.iter().enumerate();
        Self {
            workload,
            lexicon,
            scheduler,
            device: VirtualDevice {
                cost,
                block_bytes,
                now: Duration::ZERO,
                under_way: Vec::new(),
                produced: Vec::new(),
            },
            positions: vec![Position::default(); workload.conversations.len()],
            due: conversations.map(|(index, conversation)| Reverse((conversation.arrival, index))).collect(),
            served: Vec::new(),
            occupancy: Vec::new(),
        }
    }

    /// Gives nothing if it is interrupted.
    pub fn play(mut self, interrupt: &Interrupt, observer: Observer<'_>) -> Result<Option<Run>, LabError> {
        let mut going = true;
        while going {
            if interrupt.has_come() {
                return Ok(None);
            }
            self.send_due()?;
            let Ok(progress) = self.scheduler.step(&mut self.device);
            for (SequenceId(index), token, cached) in std::mem::take(&mut self.device.produced) {
                self.receive(index as usize, token, cached, observer);
            }
            self.sample_tiers();
            going = progress == Progress::Computed || self.wait();
        }
        let Self { served, occupancy, scheduler, .. } = self;
        Ok(Some(Run { served, failed: 0, occupancy, stats: scheduler.stats(), outputs_digest: None }))
    }

    fn send_due(&mut self) -> Result<(), LabError> {
        while let Some(&Reverse((sent, index))) = self.due.peek().filter(|due| due.0.0 <= self.device.now) {
            self.due.pop();
            let (conversation, position) = (&self.workload.conversations[index], &mut self.positions[index]);
            let turn = &conversation.turns[position.turn];
            position.tokens = turn.prompt(self.lexicon, std::mem::take(&mut position.tokens));
            (position.sent, position.prompt_tokens) = (sent, position.tokens.len());
            let max_len = position.prompt_tokens + turn.answer_tokens;
            let sequence = Sequence::new(SequenceId(index as u64), position.tokens.clone(), None, max_len);
            self.scheduler
                .add(sequence.in_workflow(Some(&conversation.key)), self.device.now)
                .map_err(LabError::own)?;
        }
        Ok(())
    }

    fn receive(&mut self, index: usize, token: u32, cached: CachedTokens, observer: Observer<'_>) {
        let (turns, position, now) =
            (&self.workload.conversations[index].turns, &mut self.positions[index], self.device.now);
        if position.tokens.len() == position.prompt_tokens {
            position.first_token = now;
            observer(index, position.turn, &position.tokens);
        }
        position.tokens.push(token);
        let &mut Position { turn, prompt_tokens, sent, first_token, .. } = position;
        if position.tokens.len() < prompt_tokens + turns[turn].answer_tokens {
            return;
        }
        let (ttft, device_tokens, host_tokens) = (first_token - sent, cached.device, cached.host);
        self.served.push(Served { sent, ttft, ended: now, prompt_tokens, device_tokens, host_tokens });
        position.turn += 1;
        match turns.get(position.turn) {
            Some(next) => self.due.push(Reverse((next.departure(sent, now), index))),
            None => position.tokens = Vec::new(),
        }
    }

    /// Moves the clock on to whatever lets the scheduler go on, and says whether there is any such thing.
    fn wait(&mut self) -> bool {
        if self.scheduler.has_sequences() {
            let Ok(()) = self.device.wait_for_transfer();
            return true;
        }
        let copies = self.device.under_way.iter().map(|&(end, _)| end);
        let next = copies.chain(self.due.peek().map(|due| due.0.0)).min();
        self.device.now = next.unwrap_or_default().max(self.device.now);
        next.is_some()
    }

    fn sample_tiers(&mut self) {
        let time_s = self.device.now.as_secs_f64();
        if self.occupancy.last().is_none_or(|last| time_s - last.time_s >= SAMPLE_EVERY_S.max(time_s / 200.0)) {
            let cache = self.scheduler.stats().cache;
            let share = |tier: TierStats| (tier.capacity > 0).then(|| tier.cached as f64 / tier.capacity as f64);
            self.occupancy.push(Occupancy {
                time_s,
                device: share(cache.device).unwrap_or(0.0),
                host: share(cache.host),
            });
        }
    }
}
