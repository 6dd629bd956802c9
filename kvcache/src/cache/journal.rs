//! Every key enters and leaves a tier through here, so totals and events cannot miss one.

use std::time::Duration;

use super::Cache;
use crate::tier::Tier;
use crate::{Block, BlockId, CacheEvent, Change, Source, TierName};

impl Cache {
    /// Keeps events from now on, until [`take_events`](Self::take_events) collects them.
    pub fn record_events(&mut self) {
        self.events.get_or_insert_default();
    }

    /// The events since the last call.
    pub fn take_events(&mut self) -> Vec<CacheEvent> {
        self.events.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Gives a taken block its key, and pins it once.
    pub(super) fn insert(&mut self, id: BlockId, block: Block, source: Source, now: Duration) {
        let tier = if source == Source::Stored { TierName::Host } else { TierName::Device };
        self.tier(tier).insert(id, block, now);
        if source == Source::Prefetched {
            self.unclaimed.insert(block.key);
            self.totals.prefetched += 1;
        }
        self.note(tier, Change::Added(block, source), now);
    }

    /// Notes that a request has taken a device block, which may have been prefetched for it.
    pub(super) fn claim(&mut self, id: BlockId) {
        self.totals.prefetches_used += u64::from(self.unclaimed.remove(&self.device.block(id).key));
    }

    /// Takes `count` spare blocks, free ones first.
    pub(super) fn take(&mut self, tier: TierName, count: usize, now: Duration) -> Vec<BlockId> {
        for _ in self.tier(tier).free()..count {
            self.reclaim(tier, now);
        }
        self.tier(tier).take(count)
    }

    /// Frees every retired block.
    pub(super) fn sweep(&mut self, tier: TierName, now: Duration) {
        for _ in 0..self.tier(tier).retired().count() {
            self.reclaim(tier, now);
        }
        if self.tier(tier).cached() == 0 {
            self.note(tier, Change::Cleared, now);
        }
    }

    /// Frees a block that nothing pins, whatever the policy would choose.
    pub(super) fn discard(&mut self, tier: TierName, id: BlockId, now: Duration) {
        let block = self.tier(tier).discard(id, now);
        self.note_eviction(tier, block, now);
    }

    fn reclaim(&mut self, tier: TierName, now: Duration) {
        let block = self.tier(tier).reclaim();
        self.note_eviction(tier, block, now);
    }

    fn note_eviction(&mut self, tier: TierName, block: Block, now: Duration) {
        match tier {
            TierName::Device => {
                self.totals.device.evictions += 1;
                self.unclaimed.remove(&block.key);
            }
            TierName::Host => self.totals.host.evictions += 1,
        }
        self.note(tier, Change::Evicted(block), now);
    }

    fn note(&mut self, tier: TierName, change: Change, time: Duration) {
        if let Some(events) = &mut self.events {
            events.push(CacheEvent { time, tier, change });
        }
    }

    pub(super) fn tier(&mut self, tier: TierName) -> &mut Tier {
        match tier {
            TierName::Device => &mut self.device,
            TierName::Host => &mut self.host,
        }
    }
}
