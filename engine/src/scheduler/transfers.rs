//! Hands the cache's transfers to the executor and back, and picks up after one that failed.

use rekindle_kvcache::Cache;

use super::{Running, Scheduler};
use crate::executor::Executor;

impl Scheduler {
    /// Moves the device's idle blocks to the host or, with `both_tiers`, forgets the idle blocks of both. Says whether
    /// the device is left without cached blocks; those of running sequences stay.
    pub fn reset_cache<E: Executor>(&mut self, executor: &mut E, both_tiers: bool) -> Result<bool, E::Error> {
        let attempt = if both_tiers { Cache::clear } else { Cache::flush_device };
        while !attempt(&mut self.cache, executor.now()) {
            self.start_transfers(executor)?;
            executor.wait_for_transfer()?;
            self.finish_transfers(executor)?;
        }
        Ok(self.cache.stats().device.cached == 0)
    }

    pub(super) fn start_transfers<E: Executor>(&mut self, executor: &mut E) -> Result<(), E::Error> {
        self.cache.take_transfers().into_iter().try_for_each(|transfer| executor.start_transfer(transfer))
    }

    pub(super) fn finish_transfers<E: Executor>(&mut self, executor: &mut E) -> Result<(), E::Error> {
        loop {
            for transfer in executor.finished_transfers()? {
                self.cache.finish(transfer, executor.now());
            }
            if !self.cache.needs_recovery() {
                return Ok(());
            }
            if !self.cache.has_transfers() {
                break;
            }
            executor.wait_for_transfer()?;
        }
        self.cache.recover(self.running.iter_mut().map(|running| &mut running.lease), executor.now());
        for Running { sequence, lease, computed } in &mut self.running {
            *computed = (lease.span() * self.config.block_size).min(*computed);
            sequence.limit_hit(*computed);
        }
        Ok(())
    }
}
