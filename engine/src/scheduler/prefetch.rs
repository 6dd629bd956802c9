//! What the prefetch policy is told, and when its wishes are granted.

use std::time::Duration;

use rekindle_kvcache::{Cache, Fetcher, PrefetchPolicy, Visit};

use super::{Scheduler, SchedulerConfig, Sequence};

type Hook = fn(&mut (dyn PrefetchPolicy + 'static), &Visit<'_>, &mut Fetcher<'_>);

pub(super) struct Prefetcher {
    pub policy: Box<dyn PrefetchPolicy>,
    pub config: SchedulerConfig,
}

impl Prefetcher {
    pub fn tell(&mut self, hook: Hook, sequence: &mut Sequence, cache: &mut Cache, now: Duration) {
        if self.config.prefix_caching {
            let (workflow, reusable) = (sequence.workflow, sequence.prompt_len - 1);
            let visit = Visit::new(workflow, sequence.keys(reusable, self.config.block_size), now);
            hook(&mut *self.policy, &visit, &mut cache.fetcher());
        }
    }
}

impl Scheduler {
    /// Spends the room that running sequences neither hold nor are promised. The policy hears only of waiting sequences
    /// that fit in it together, or a later one's blocks would evict an earlier one's.
    pub(super) fn prefetch(&mut self, now: Duration) {
        let promised = self.promised_blocks();
        let mut room = self.cache.available().saturating_sub(promised);
        for sequence in &mut self.waiting {
            let Some(left) = room.checked_sub(sequence.tokens.len().div_ceil(self.config.block_size)) else { break };
            room = left;
            if !std::mem::replace(&mut sequence.has_waited, true) {
                self.prefetcher.tell(PrefetchPolicy::on_wait, sequence, &mut self.cache, now);
            }
        }
        self.cache.prefetch(promised, now);
    }
}
