//! An executor whose "KV" for a position is a hash of the tokens up to it, so that any wrong block shows.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rekindle_kvcache::{BlockCopy, BlockId, Direction, Transfer};

use crate::executor::{Executor, Outcome, SequenceId, Work};
use crate::scheduler::SchedulerConfig;

const GARBAGE: u64 = 0;

#[derive(Default)]
pub struct Record {
    pub chunks: Vec<Range<usize>>,
    pub output: Vec<u32>,
}

pub struct FakeDevice {
    config: SchedulerConfig,
    device: Vec<Vec<u64>>,
    host: Vec<Vec<u64>>,
    /// Copies spoil their target when they start, and read their source only when they end, in any order.
    under_way: Vec<Transfer>,
    done: Vec<Transfer>,
    /// The chance that a block's copy fails, and leaves its target spoilt.
    pub failure_rate: f64,
    /// The copies that have, by their direction.
    pub failures: Vec<Direction>,
    records: HashMap<SequenceId, Record>,
    rng: ChaCha8Rng,
}

fn fold(hash: u64, token: u32) -> u64 {
    (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23) | 1
}

/// The token that the fake model gives after `tokens`.
pub fn next_token(tokens: &[u32]) -> u32 {
    (tokens.iter().copied().fold(1, fold) >> 32) as u32 % 4
}

impl FakeDevice {
    pub fn new(config: SchedulerConfig, device_blocks: usize, host_blocks: usize, seed: u64) -> Self {
        let pool = |blocks| vec![vec![GARBAGE; config.block_size]; blocks];
        Self {
            config,
            device: pool(device_blocks),
            host: pool(host_blocks),
            under_way: Vec::new(),
            done: Vec::new(),
            failure_rate: 0.0,
            failures: Vec::new(),
            records: HashMap::new(),
            rng: ChaCha8Rng::seed_from_u64(seed),
        }
    }

    pub fn record(&self, id: u64) -> &Record {
        &self.records[&SequenceId(id)]
    }

    pub fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.under_way.iter().chain(&self.done)
    }

    /// The source and the target of a copy.
    fn ends(&mut self, direction: Direction, copy: BlockCopy) -> (&[u64], &mut [u64]) {
        let (device, host) = (&mut self.device[copy.device.0 as usize], &mut self.host[copy.host.0 as usize]);
        match direction {
            Direction::Store => (device, host),
            Direction::Restore => (host, device),
        }
    }

    fn complete_one(&mut self) {
        if self.under_way.is_empty() {
            return;
        }
        let mut transfer = self.under_way.swap_remove(self.rng.random_range(0..self.under_way.len()));
        let (direction, copies) = (transfer.direction(), transfer.copies().to_vec());
        for copy in copies {
            if self.rng.random_bool(self.failure_rate) {
                transfer.fail(copy);
                self.failures.push(direction);
            } else {
                let (source, target) = self.ends(direction, copy);
                target.copy_from_slice(source);
            }
        }
        self.done.push(transfer);
    }

    fn compute(&mut self, work: &Work<'_>) -> Outcome {
        let block_size = self.config.block_size;
        let mut hash = 1;
        for (position, &token) in work.tokens[..work.end].iter().enumerate() {
            hash = fold(hash, token);
            let BlockId(block) = work.blocks[position / block_size];
            let slot = &mut self.device[block as usize][position % block_size];
            if position < work.start {
                assert_eq!(*slot, hash, "{:?} reads wrong KV at position {position}", work.id);
            }
            *slot = hash;
        }
        let record = self.records.entry(work.id).or_default();
        assert!(!record.chunks.is_empty() || work.admission.cached.total() <= work.start, "a hit is overstated");
        record.chunks.push(work.start..work.end);
        if !work.yields_token() {
            return Outcome::Pending;
        }
        let token = next_token(work.tokens);
        record.output.push(token);
        Outcome::Next(token)
    }
}

impl Executor for FakeDevice {
    type Error = Infallible;

    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn execute(&mut self, step: &[Work<'_>]) -> Result<Vec<Outcome>, Infallible> {
        assert!(step.len() <= self.config.max_seqs);
        assert!(step.iter().all(|work| work.start < work.end));
        assert!(step.iter().map(|work| work.end - work.start).sum::<usize>() <= self.config.token_budget);
        Ok(step.iter().map(|work| self.compute(work)).collect())
    }

    fn start_transfer(&mut self, transfer: Transfer) -> Result<(), Infallible> {
        transfer.copies().iter().for_each(|&copy| self.ends(transfer.direction(), copy).1.fill(GARBAGE));
        self.under_way.push(transfer);
        Ok(())
    }

    fn finished_transfers(&mut self) -> Result<Vec<Transfer>, Infallible> {
        while self.rng.random_bool(0.3) {
            self.complete_one();
        }
        Ok(std::mem::take(&mut self.done))
    }

    fn wait_for_transfer(&mut self) -> Result<(), Infallible> {
        self.complete_one();
        Ok(())
    }
}
