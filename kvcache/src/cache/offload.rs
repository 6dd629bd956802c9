//! Evicting to the host tier, and restoring from it.

use std::time::Duration;

use super::{Cache, Lease, Room};
use crate::{BlockCopy, BlockId, Direction, Source, TierName, Transfer};

impl Cache {
    /// Brings the host's part of a lease to the device, as far as there is room now. Call it until it is ready.
    pub fn restore(&mut self, lease: &mut Lease, now: Duration) -> Room {
        self.share_restores(lease, now);
        if lease.on_host.len() > self.available() {
            return Room::Full;
        }
        self.start_restore(lease, Source::Restored, now);

        let unchecked = &lease.blocks[lease.ready..lease.keyed];
        lease.ready += unchecked.iter().take_while(|&&id| !self.is_arriving(id)).count();
        if lease.ready == lease.keyed && lease.on_host.is_empty() { Room::Ready } else { Room::Wait }
    }

    /// Starts to store victims now, so that the next `blocks` blocks can be had without waiting. They remain hits on
    /// the device until they are reused.
    pub fn store_ahead(&mut self, blocks: usize, now: Duration) {
        if self.host.capacity() > 0 {
            self.evict_until(blocks, now);
        }
    }

    /// The transfers that the calls since the last one have asked for. Start them in this order.
    pub fn take_transfers(&mut self) -> Vec<Transfer> {
        std::mem::take(&mut self.unstarted)
    }

    /// Whether any transfer has yet to be handed back.
    pub fn has_transfers(&self) -> bool {
        !self.in_transit.is_empty()
    }

    /// Notes that a transfer is over. If a copy of it has failed, [`recover`](Self::recover) must follow.
    pub fn finish(&mut self, Transfer { direction, copies, failed }: Transfer, now: Duration) {
        for copy in copies {
            self.in_transit.remove(&copy.device);
            self.host.unpin(copy.host, now);
            if direction == Direction::Restore {
                self.device.unpin(copy.device, now);
            }
            match direction {
                _ if failed.contains(&copy) => self.failed.push((direction, copy)),
                Direction::Store => self.totals.stored += 1,
                Direction::Restore => self.totals.restored += 1,
            }
        }
    }

    /// Moves every idle block from the device to the host. Until it returns true, finish a transfer and call it again.
    pub fn flush_device(&mut self, now: Duration) -> bool {
        self.wishes.clear();
        self.evict_until(usize::MAX, now);
        if self.has_transfers() {
            return false;
        }
        self.sweep(TierName::Device, now);
        true
    }

    /// Forgets every idle block of both tiers. Until it returns true, finish a transfer and call it again.
    pub fn clear(&mut self, now: Duration) -> bool {
        if self.has_transfers() {
            return false;
        }
        for tier in [TierName::Device, TierName::Host] {
            self.tier(tier).evict_until(usize::MAX, now);
            self.sweep(tier, now);
        }
        true
    }

    /// Evicts for `wanted` blocks, and says how many of them can be taken at once. Blocks are reused strictly in the
    /// order of their eviction, so how long a copy takes never changes what stays cached.
    pub(super) fn make_room(&mut self, wanted: usize, now: Duration) -> usize {
        self.evict_until(wanted, now);
        let free = self.device.free().min(wanted);
        let stored = self.device.retired().take(wanted - free).take_while(|id| !self.in_transit.contains_key(id));
        free + stored.count()
    }

    /// Queues copies for as many of the lease's host blocks as there is room for.
    pub(super) fn start_restore(&mut self, lease: &mut Lease, source: Source, now: Duration) {
        let count = self.make_room(lease.on_host.len(), now);
        let places = self.take(TierName::Device, count, now).into_iter().zip(lease.on_host.drain(..count));
        let copies: Vec<_> = places.map(|(device, host)| BlockCopy { device, host }).collect();
        for &BlockCopy { device, host } in &copies {
            // The copy keeps the pin of the insert, and takes over the lease's pin on the host.
            self.insert(device, *self.host.block(host), source, now);
            self.hold(device, now);
            lease.blocks.push(device);
        }
        lease.keyed += count;
        self.queue(Direction::Restore, &copies);
    }

    /// Another lease may have brought the next blocks of this one's chain to the device meanwhile.
    fn share_restores(&mut self, lease: &mut Lease, now: Duration) {
        while let Some(&host) = lease.on_host.front()
            && let Some(device) = self.device.find(self.host.block(host).key)
        {
            self.hold(device, now);
            self.claim(device);
            self.host.unpin(host, now);
            lease.on_host.pop_front();
            lease.blocks.push(device);
            lease.keyed += 1;
        }
    }

    fn evict_until(&mut self, wanted: usize, now: Duration) {
        let victims = self.device.evict_until(wanted, now);
        if self.host.capacity() > 0 && !victims.is_empty() {
            self.store(&victims, now);
        }
    }

    /// Sends victims to the host, unless it has them already. They come children first.
    fn store(&mut self, victims: &[BlockId], now: Duration) {
        let (mut kept, mut new) = (Vec::new(), Vec::new());
        for &victim in victims {
            match self.host.find(self.device.block(victim).key) {
                Some(copy) => {
                    self.host.pin(copy, now);
                    self.host.touch(copy);
                    kept.push(copy);
                }
                None => new.push(victim),
            }
        }

        self.host.evict_until(new.len(), now);
        // A child is useless without its parent, so if not all fit, the children are dropped.
        let (dropped, new) = new.split_at(new.len().saturating_sub(self.host.spare()));
        self.totals.dropped += dropped.len() as u64;
        // A chain lies in ascending blocks on the device. Keep it so on the host, for the copies to coalesce.
        let places = new.iter().zip(self.take(TierName::Host, new.len(), now).into_iter().rev());
        let copies: Vec<_> = places.map(|(&device, host)| BlockCopy { device, host }).collect();
        for &BlockCopy { device, host } in &copies {
            self.insert(host, *self.device.block(device), Source::Stored, now);
        }
        self.queue(Direction::Store, &copies);

        for copy in kept {
            self.host.unpin(copy, now);
        }
    }

    fn queue(&mut self, direction: Direction, copies: &[BlockCopy]) {
        self.in_transit.extend(copies.iter().map(|copy| (copy.device, direction)));
        for part in copies.chunks(Transfer::MAX_BLOCKS) {
            let mut copies = part.to_vec();
            copies.sort_unstable_by_key(|copy| copy.device);
            self.unstarted.push(Transfer { direction, copies, failed: Vec::new() });
        }
    }
}
