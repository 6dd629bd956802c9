//! The ordered set in which a policy keeps its candidates.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::BlockKey;

/// Keys ordered by a rank, with every operation in O(log n).
#[derive(Debug, Clone)]
pub struct Ranking<R> {
    order: BTreeSet<(R, BlockKey)>,
    ranks: FxHashMap<BlockKey, R>,
}

impl<R> Default for Ranking<R> {
    fn default() -> Self {
        Self { order: BTreeSet::new(), ranks: FxHashMap::default() }
    }
}

impl<R: Ord + Copy> Ranking<R> {
    /// Adds the key, or moves it to a new rank.
    pub fn insert(&mut self, key: BlockKey, rank: R) {
        if let Some(old) = self.ranks.insert(key, rank) {
            self.order.remove(&(old, key));
        }
        self.order.insert((rank, key));
    }

    /// Removes the key, if it is here.
    pub fn remove(&mut self, key: BlockKey) {
        if let Some(rank) = self.ranks.remove(&key) {
            self.order.remove(&(rank, key));
        }
    }

    /// The key of the lowest rank.
    pub fn lowest(&self) -> Option<BlockKey> {
        self.order.first().map(|&(_, key)| key)
    }

    /// The key of the highest rank.
    pub fn highest(&self) -> Option<BlockKey> {
        self.order.last().map(|&(_, key)| key)
    }

    /// The key's rank, if it is here.
    pub fn rank(&self, key: BlockKey) -> Option<R> {
        self.ranks.get(&key).copied()
    }
}
