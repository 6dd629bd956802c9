//! The two tiers together: leases here, the movement between tiers in `offload` and `fetch`, what follows when that
//! fails in `recovery`, and the record of it all in `journal`.

mod audit;
mod fetch;
mod journal;
mod offload;
mod recovery;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

pub use fetch::Fetcher;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::tier::Tier;
use crate::{Block, BlockCopy, BlockId, BlockKey, CacheEvent, Direction, EvictionPolicy, Source, TierName, Transfer};

/// A tier's size and policy.
pub struct TierConfig {
    /// The number of usable blocks. A host tier of 0 is off.
    pub blocks: usize,
    /// What orders its evictions.
    pub policy: Box<dyn EvictionPolicy>,
}

/// How much of a chain the cache holds, in blocks. The device's part comes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hit {
    /// Blocks that are ready on the device.
    pub device: usize,
    /// Blocks that are on the host, or on their way from it.
    pub host: usize,
    /// Of all these, the blocks that a lease holds already, and that cost no further room.
    pub shared: usize,
}

/// Whether a lease got the blocks that it needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Room {
    /// It has them.
    Ready,
    /// Copies must finish first. Ask again after one has.
    Wait,
    /// Other leases hold too many. One must be released first.
    Full,
}

/// The blocks of one sequence. Hand it back to [`Cache::release`].
///
/// ```text
/// blocks:  [ ready | arriving | private ]    then `on_host`, which has no device blocks yet
///          '--- keyed -------'
/// ```
#[derive(Debug, Default)]
#[must_use = "its blocks stay held until it is released"]
pub struct Lease {
    blocks: Vec<BlockId>,
    /// The leading blocks that have keys, and that other leases may share.
    keyed: usize,
    /// The leading keyed blocks that are known to hold their KV.
    ready: usize,
    /// Pinned host blocks that continue the chain. While there are any, every device block is keyed.
    on_host: VecDeque<BlockId>,
}

impl Lease {
    /// The device blocks, in the sequence's order.
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// The blocks that it will have on the device once it is restored.
    pub fn span(&self) -> usize {
        self.blocks.len() + self.on_host.len()
    }
}

/// One tier's occupancy, and its totals since the start, in blocks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TierStats {
    /// The tier's size.
    pub capacity: usize,
    /// Blocks that have keys.
    pub cached: usize,
    /// Blocks that leases found here.
    pub hits: u64,
    /// Blocks that have lost their place here.
    pub evictions: u64,
}

/// The cache's occupancy, and its totals since the start, in blocks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CacheStats {
    /// The device tier.
    pub device: TierStats,
    /// The host tier.
    pub host: TierStats,
    /// Device blocks that leases hold.
    pub held: usize,
    /// Blocks that have been copied to the host.
    pub stored: u64,
    /// Blocks that have been copied to the device.
    pub restored: u64,
    /// Blocks whose copy to the device was begun for the prefetch policy.
    pub prefetched: u64,
    /// Those of them that a request took before they were evicted again.
    pub prefetches_used: u64,
    /// Evicted blocks that the host tier had no room for.
    pub dropped: u64,
}

/// A paged KV cache with two tiers. It takes keys, not tokens, and is told the time.
pub struct Cache {
    device: Tier,
    host: Tier,
    /// The number of leases that hold each keyed device block.
    holders: FxHashMap<BlockId, usize>,
    /// The number of device blocks that are held and have no key yet.
    private: usize,
    /// Device blocks that a copy reads or writes.
    in_transit: FxHashMap<BlockId, Direction>,
    unstarted: Vec<Transfer>,
    /// Copies that have failed, and whose blocks still have their keys.
    failed: Vec<(Direction, BlockCopy)>,
    /// The chains that the prefetch policy has asked for, oldest first.
    wishes: VecDeque<Vec<BlockKey>>,
    /// Prefetched device blocks that no request has taken yet.
    unclaimed: FxHashSet<BlockKey>,
    events: Option<Vec<CacheEvent>>,
    totals: CacheStats,
}

impl Cache {
    /// An empty cache.
    pub fn new(device: TierConfig, host: TierConfig) -> Self {
        Self {
            device: Tier::new(device.blocks, device.policy),
            host: Tier::new(host.blocks, host.policy),
            holders: FxHashMap::default(),
            private: 0,
            in_transit: FxHashMap::default(),
            unstarted: Vec::new(),
            failed: Vec::new(),
            wishes: VecDeque::new(),
            unclaimed: FxHashSet::default(),
            events: None,
            totals: CacheStats::default(),
        }
    }

    /// The number of device blocks that no lease holds. All of them can be had, if need be after copies finish.
    pub fn available(&self) -> usize {
        self.device.capacity() - self.holders.len() - self.private
    }

    /// The occupancy and the totals.
    pub fn stats(&self) -> CacheStats {
        let fill = |tier: &Tier, totals| TierStats { capacity: tier.capacity(), cached: tier.cached(), ..totals };
        CacheStats {
            device: fill(&self.device, self.totals.device),
            host: fill(&self.host, self.totals.host),
            held: self.device.capacity() - self.available(),
            ..self.totals
        }
    }

    /// What [`acquire`](Self::acquire) would find of a chain of keys. It changes nothing.
    pub fn lookup(&self, keys: &[BlockKey]) -> Hit {
        let (on_device, on_host) = self.find_chain(keys);
        let device = on_device.iter().take_while(|&&id| !self.is_arriving(id)).count();
        let shared = on_device.iter().filter(|id| self.holders.contains_key(id)).count();
        Hit { device, host: on_device.len() - device + on_host.len(), shared }
    }

    /// Pins the longest cached prefix of a chain, in both tiers. Call [`restore`](Self::restore) before reading it.
    pub fn acquire(&mut self, keys: &[BlockKey], now: Duration) -> (Lease, Hit) {
        let hit = self.lookup(keys);
        let lease = self.pin_chain(keys, now);
        for &id in &lease.blocks {
            self.device.hit(id, now);
            self.claim(id);
        }
        for &id in &lease.on_host {
            self.host.hit(id, now);
        }
        self.totals.device.hits += hit.device as u64;
        self.totals.host.hits += hit.host as u64;
        (lease, hit)
    }

    /// Extends a restored lease to `blocks` blocks. It takes all that are missing, or none.
    pub fn grow(&mut self, lease: &mut Lease, blocks: usize, now: Duration) -> Room {
        assert!(lease.on_host.is_empty(), "a lease is restored before it grows");
        let missing = blocks.saturating_sub(lease.blocks.len());
        if missing > self.available() {
            return Room::Full;
        }
        if self.make_room(missing, now) < missing {
            return Room::Wait;
        }
        lease.blocks.extend(self.take(TierName::Device, missing, now));
        self.private += missing;
        Room::Ready
    }

    /// Gives keys to the lease's first `keys.len()` blocks, whose KV must be computed. Where the device has a key
    /// already, the lease takes that block and frees its own: the contents are equal, bit for bit. Gives the
    /// depths that have just got their keys.
    pub fn publish(&mut self, lease: &mut Lease, keys: &[BlockKey], now: Duration) -> Range<usize> {
        let first = lease.keyed;
        for depth in first..keys.len() {
            let own = lease.blocks[depth];
            match self.device.find(keys[depth]) {
                // That block cannot be read yet. A later call takes up from here.
                Some(twin) if self.is_arriving(twin) => break,
                Some(twin) => {
                    self.hold(twin, now);
                    self.device.give_back(own);
                    lease.blocks[depth] = twin;
                }
                None => {
                    let parent = depth.checked_sub(1).map(|before| keys[before]);
                    self.insert(own, Block { key: keys[depth], parent, depth, last_use: 0 }, Source::Computed, now);
                    self.holders.insert(own, 1);
                }
            }
            self.private -= 1;
            lease.keyed += 1;
            lease.ready += 1;
        }
        first..lease.keyed
    }

    /// Lets go of a lease. Its keyed blocks stay cached, and restores that have begun run on.
    pub fn release(&mut self, lease: Lease, now: Duration) {
        for &id in lease.on_host.iter().rev() {
            self.host.unpin(id, now);
        }
        let (keyed, private) = lease.blocks.split_at(lease.keyed);
        for &id in private.iter().rev() {
            self.device.give_back(id);
        }
        self.private -= private.len();
        for &id in keyed.iter().rev() {
            match self.holders.remove(&id) {
                Some(holders @ 2..) => _ = self.holders.insert(id, holders - 1),
                _ => {
                    self.device.touch(id);
                    self.device.unpin(id, now);
                }
            }
        }
    }

    /// The device holds no key without its parent, so a chain is a run on the device and then a run on the host. A
    /// block that is still being stored is on the device, so those found on the host are complete.
    fn find_chain(&self, keys: &[BlockKey]) -> (Vec<BlockId>, Vec<BlockId>) {
        let on_device: Vec<_> = keys.iter().map_while(|&key| self.device.find(key)).collect();
        let on_host = keys[on_device.len()..].iter().map_while(|&key| self.host.find(key)).collect();
        (on_device, on_host)
    }

    fn pin_chain(&mut self, keys: &[BlockKey], now: Duration) -> Lease {
        let (blocks, on_host) = self.find_chain(keys);
        blocks.iter().for_each(|&id| self.hold(id, now));
        on_host.iter().for_each(|&id| self.host.pin(id, now));
        let ready = blocks.iter().take_while(|&&id| !self.is_arriving(id)).count();
        Lease { keyed: blocks.len(), ready, blocks, on_host: on_host.into() }
    }

    /// All the leases that hold a block share one pin.
    fn hold(&mut self, id: BlockId, now: Duration) {
        let holders = self.holders.entry(id).or_default();
        *holders += 1;
        if *holders == 1 {
            self.device.pin(id, now);
        }
    }

    fn is_arriving(&self, id: BlockId) -> bool {
        self.in_transit.get(&id) == Some(&Direction::Restore)
    }
}
