//! The record of what the cache gained and lost, for those who keep track of it from outside.

use std::ops::Range;

use rekindle_kvcache::{BlockKey, CacheEvent};
use rustc_hash::FxHashMap;

use super::{Scheduler, Sequence};

/// The tokens of blocks.
pub type Contents = FxHashMap<BlockKey, Box<[u32]>>;

/// What has happened to the cache since the last look.
#[derive(Debug, Default)]
pub struct Changes {
    /// In order.
    pub events: Vec<CacheEvent>,
    /// The tokens of the blocks that were computed, which the cache does not know. Those under a salt are left out.
    pub contents: Contents,
}

impl Scheduler {
    /// Keeps changes from now on, until [`take_changes`](Self::take_changes) collects them.
    pub fn record_changes(&mut self) {
        self.cache.record_events();
        self.contents.get_or_insert_default();
    }

    /// The changes since the last call.
    pub fn take_changes(&mut self) -> Changes {
        let contents = self.contents.as_mut().map(std::mem::take).unwrap_or_default();
        Changes { events: self.cache.take_events(), contents }
    }
}

impl Sequence {
    pub(super) fn record_blocks(&mut self, depths: Range<usize>, block_size: usize, contents: &mut Contents) {
        for depth in if self.is_salted { 0..0 } else { depths } {
            let key = self.keys((depth + 1) * block_size, block_size)[depth];
            contents.insert(key, self.tokens[depth * block_size..][..block_size].into());
        }
    }
}
