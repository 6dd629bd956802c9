//! Which prefixes have been sent before: what a cache that never evicts would hold.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Prefixes are told apart to this many tokens, which is the smallest block.
pub(crate) const GRAIN: usize = 16;

/// Counts the sequences that began with each prefix.
#[derive(Debug, Default)]
pub(crate) struct Prefixes(HashMap<u64, u32>);

/// The hash of each prefix of a sequence that is a whole number of grains long.
pub(crate) struct Chain(Vec<u64>);

impl Chain {
    pub fn of(tokens: &[u32]) -> Self {
        let mut hasher = DefaultHasher::new();
        let links = tokens.chunks_exact(GRAIN).map(|grain| {
            grain.hash(&mut hasher);
            hasher.finish()
        });
        Self(links.collect())
    }
}

impl Prefixes {
    /// Counts one more sequence.
    pub fn insert(&mut self, chain: &Chain) {
        for &link in &chain.0 {
            *self.0.entry(link).or_default() += 1;
        }
    }

    /// The length in tokens of the longest prefix of `chain` that has been counted at least `times` times.
    pub fn longest(&self, chain: &Chain, times: u32) -> usize {
        GRAIN * chain.0.partition_point(|link| self.0.get(link).is_some_and(|&count| count >= times))
    }
}
