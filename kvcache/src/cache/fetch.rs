//! Restoring chains that no request needs yet.
//!
//! A prefetch holds blocks only within one call, so it never stands between a request and its room.

use std::time::Duration;

use super::{Cache, Hit, Room};
use crate::{BlockKey, Source};

/// Older wishes than these are stale, and are dropped.
const MAX_WISHES: usize = 64;

/// What a [`PrefetchPolicy`](crate::PrefetchPolicy) may know of the cache, and ask of it.
pub struct Fetcher<'a>(&'a mut Cache);

impl Fetcher<'_> {
    /// Asks for the host's part of a chain, given from its first block. The cache brings it once no request waits for
    /// room, and evicts for it as for a request. A chain that does not fit beside the running requests is passed over.
    pub fn fetch(&mut self, keys: &[BlockKey]) {
        if self.0.wishes.len() == MAX_WISHES {
            self.0.wishes.pop_front();
        }
        self.0.wishes.push_back(keys.to_vec());
    }

    /// How much of a chain each tier holds.
    pub fn lookup(&self, keys: &[BlockKey]) -> Hit {
        self.0.lookup(keys)
    }

    /// The device blocks that can be filled without a further eviction.
    pub fn spare_blocks(&self) -> usize {
        self.0.device.spare()
    }

    /// The device blocks that no request holds, spare ones included.
    pub fn available_blocks(&self) -> usize {
        self.0.available()
    }

    /// Whether a copy between the tiers is under way.
    pub fn is_copying(&self) -> bool {
        self.0.has_transfers()
    }
}

impl Cache {
    /// The handle that a prefetch policy is given.
    pub fn fetcher(&mut self) -> Fetcher<'_> {
        Fetcher(self)
    }

    /// Starts the restores that the policy has asked for, oldest first, as far as there is room now. It leaves
    /// `reserved` blocks available. Call it again after a transfer has finished.
    pub fn prefetch(&mut self, reserved: usize, now: Duration) {
        while let Some(keys) = self.wishes.pop_front() {
            if self.start_prefetch(&keys, reserved, now) == Room::Wait {
                return self.wishes.push_front(keys);
            }
        }
    }

    fn start_prefetch(&mut self, keys: &[BlockKey], reserved: usize, now: Duration) -> Room {
        let keys = &keys[..self.linked(keys)];
        let Hit { device, host, shared } = self.lookup(keys);
        if host == 0 {
            return Room::Ready;
        }
        if device + host - shared + reserved > self.available() {
            return Room::Full;
        }
        let mut lease = self.pin_chain(keys, now);
        self.start_restore(&mut lease, Source::Prefetched, now);
        let room = if lease.on_host.is_empty() { Room::Ready } else { Room::Wait };
        self.release(lease, now);
        room
    }

    /// How many leading keys are cached and form a chain. A policy may pass any keys, and the device must not get a
    /// block without its parent.
    fn linked(&self, keys: &[BlockKey]) -> usize {
        let parent_of =
            |key| [&self.device, &self.host].iter().find_map(|tier| Some(tier.block(tier.find(key)?).parent));
        let parents = std::iter::once(None).chain(keys.iter().copied().map(Some));
        keys.iter().zip(parents).take_while(|&(&key, parent)| parent_of(key) == Some(parent)).count()
    }
}
