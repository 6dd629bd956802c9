//! Which prefixes have been sent before, and so what a cache may hold.

use std::hash::{DefaultHasher, Hash, Hasher};

use hashlink::LruCache;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// Prefixes are told apart to this many tokens, which is the smallest block.
pub(crate) const GRAIN: usize = 16;

/// A sequence, as the hash of each of its prefixes that is a whole number of grains long.
pub(crate) struct Chain {
    links: Vec<u64>,
    tokens: usize,
}

/// Counts the sequences that began with each prefix, like a cache that never evicts.
#[derive(Default)]
pub(crate) struct Prefixes(FxHashMap<u64, u32>);

/// The prefixes that a cache of some size holds if it evicts the least recently used.
pub(crate) struct RecentPrefixes(LruCache<u64, (), FxBuildHasher>);

impl Chain {
    pub fn of(tokens: &[u32]) -> Self {
        let mut hasher = DefaultHasher::new();
        let links = tokens.chunks_exact(GRAIN).map(|grain| {
            grain.hash(&mut hasher);
            hasher.finish()
        });
        Self { links: links.collect(), tokens: tokens.len() }
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }
}

impl Prefixes {
    /// Counts one more sequence.
    pub fn insert(&mut self, chain: &Chain) {
        for &link in &chain.links {
            *self.0.entry(link).or_default() += 1;
        }
    }

    /// The length in tokens of the longest prefix of `chain` that has been counted at least `times` times.
    pub fn longest(&self, chain: &Chain, times: u32) -> usize {
        GRAIN * chain.links.partition_point(|link| self.0.get(link).is_some_and(|&count| count >= times))
    }
}

impl RecentPrefixes {
    /// Without a size in tokens, it forgets nothing.
    pub fn new(tokens: Option<usize>) -> Self {
        Self(LruCache::with_hasher(tokens.map_or(usize::MAX, |tokens| tokens / GRAIN), FxBuildHasher))
    }

    /// Goes from the end, so that no prefix is forgotten before one that extends it.
    pub fn insert(&mut self, chain: &Chain) {
        for &link in chain.links.iter().rev() {
            self.0.insert(link, ());
        }
    }

    /// The length in tokens of the longest prefix of `chain` that it holds.
    pub fn longest(&self, chain: &Chain) -> usize {
        GRAIN * chain.links.partition_point(|link| self.0.contains_key(link))
    }
}
