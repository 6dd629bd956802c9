//! The cache's invariants, as a check that tests and simulations run after every operation.

use rustc_hash::FxHashMap;

use super::{Cache, Lease};
use crate::tier::Tier;
use crate::{BlockId, Direction, Transfer};

type Counts = FxHashMap<BlockId, usize>;

impl Cache {
    /// Panics unless the books agree with the given leases and transfers, which must be all that are out. It takes
    /// time in proportion to the blocks that were ever used.
    pub fn audit<'a>(&'a self, leases: &[&Lease], started: impl IntoIterator<Item = &'a Transfer>) {
        let private: Vec<_> = leases.iter().flat_map(|lease| &lease.blocks[lease.keyed..]).copied().collect();
        let holders = count(leases.iter().flat_map(|lease| &lease.blocks[..lease.keyed]).copied());
        assert_eq!((private.len(), &holders), (self.private, &self.holders), "held blocks are miscounted");
        self.device.audit(&private);
        self.host.audit(&[]);

        let mut device_pins: Vec<_> = holders.into_keys().collect();
        let mut host_pins: Vec<_> = leases.iter().flat_map(|lease| &lease.on_host).copied().collect();
        let mut in_transit = FxHashMap::default();
        for Transfer { direction, copies, .. } in started.into_iter().chain(&self.unstarted) {
            for copy in copies {
                let (device, host) = (self.device.block(copy.device), self.host.block(copy.host));
                assert_eq!(device.key, host.key, "an end of {copy:?} was reused");
                assert_eq!(in_transit.insert(copy.device, *direction), None, "{copy:?} races another copy");
                host_pins.push(copy.host);
                device_pins.extend((*direction == Direction::Restore).then_some(copy.device));
            }
        }
        assert!(self.failed.is_empty(), "a block whose copy failed can be hit");
        assert_eq!(in_transit, self.in_transit, "copies are miscounted");
        assert_eq!(count(device_pins), pinned(&self.device), "device pins are miscounted");
        assert_eq!(count(host_pins), pinned(&self.host), "host pins are miscounted");

        assert!(self.unclaimed.iter().all(|&key| self.device.find(key).is_some()), "an evicted block awaits its use");
        for (id, _) in self.device.pins() {
            let parent = self.device.block(id).parent;
            assert!(parent.is_none_or(|key| self.device.find(key).is_some()), "{id:?} has outlived its parent");
        }
    }
}

fn count(ids: impl IntoIterator<Item = BlockId>) -> Counts {
    let mut counts = Counts::default();
    for id in ids {
        *counts.entry(id).or_default() += 1;
    }
    counts
}

fn pinned(tier: &Tier) -> Counts {
    tier.pins().filter(|&(_, pins)| pins > 0).collect()
}
