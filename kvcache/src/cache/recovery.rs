//! Dropping what a failed copy has left wrong, so that it is computed again.
//!
//! It is done while no copy is under way, so that only leases can be holding a block that must go. That wait, and one
//! pass over the device tier, are the price of a failure.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::{Cache, Lease};
use crate::{BlockId, Direction, TierName};

impl Cache {
    /// Whether a copy has failed. If so, finish every transfer and call [`recover`](Self::recover) before anything else.
    pub fn needs_recovery(&self) -> bool {
        !self.failed.is_empty()
    }

    /// Drops the host's end of each failed copy, and for a restore also the device's end and all that descends from it.
    /// Each of `leases`, which must be all that are out, is cut short before its first such block.
    pub fn recover<'a>(&mut self, leases: impl IntoIterator<Item = &'a mut Lease>, now: Duration) {
        assert!(!self.has_transfers(), "every transfer is finished before a recovery");
        let failed = std::mem::take(&mut self.failed);
        // The fault may lie in the host's bytes, so a restore is never tried again.
        let on_host: FxHashSet<_> = failed.iter().map(|(_, copy)| copy.host).collect();
        let restores = failed.iter().filter(|(direction, _)| *direction == Direction::Restore);
        let doomed = self.device.with_descendants(restores.map(|(_, copy)| copy.device).collect());
        let on_device: FxHashSet<_> = doomed.iter().copied().collect();

        for lease in leases {
            let tail = lease.split_off(|id| on_device.contains(id), |id| on_host.contains(id));
            self.release(tail, now);
        }
        doomed.into_iter().rev().for_each(|id| self.discard(TierName::Device, id, now));
        on_host.into_iter().for_each(|id| self.discard(TierName::Host, id, now));
    }
}

impl Lease {
    /// Gives up everything from its first lost block on.
    fn split_off(
        &mut self,
        lost_on_device: impl Fn(&BlockId) -> bool,
        lost_on_host: impl Fn(&BlockId) -> bool,
    ) -> Self {
        let Some(kept) = self.blocks.iter().position(lost_on_device) else {
            let kept = self.on_host.iter().position(lost_on_host).unwrap_or(self.on_host.len());
            return Self { on_host: self.on_host.split_off(kept), ..Self::default() };
        };
        // A lost block was still arriving, so it is keyed and was never counted as ready.
        let keyed = std::mem::replace(&mut self.keyed, kept) - kept;
        Self { blocks: self.blocks.split_off(kept), keyed, ready: 0, on_host: std::mem::take(&mut self.on_host) }
    }
}
