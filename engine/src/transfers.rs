//! Carries out the cache's transfers on the KV pool, beside compute.

use std::time::Duration;

use rekindle_kernels::{BlockPair, KvLayout, KvPool, PendingCopy, Result};
use rekindle_kvcache::{Direction, Transfer};

use crate::Fault;

/// The time that copies have taken, since the start.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct CopyTimes {
    pub store: Duration,
    pub restore: Duration,
}

pub(crate) struct Transfers {
    /// Oldest first.
    under_way: Vec<(Transfer, PendingCopy)>,
    layout: KvLayout,
    fault: Option<Fault>,
    times: CopyTimes,
}

impl Transfers {
    pub fn new(layout: KvLayout, fault: Option<Fault>) -> Self {
        Self { under_way: Vec::new(), layout, fault, times: CopyTimes::default() }
    }

    pub fn times(&self) -> CopyTimes {
        self.times
    }

    pub fn start(&mut self, pool: &mut KvPool, transfer: Transfer) -> Result<()> {
        let direction = match transfer.direction() {
            Direction::Store => rekindle_kernels::Direction::Store,
            Direction::Restore => rekindle_kernels::Direction::Restore,
        };
        let pairs: Vec<_> =
            transfer.copies().iter().map(|copy| BlockPair { device: copy.device.0, host: copy.host.0 }).collect();
        self.under_way.push((transfer, pool.copy(direction, &pairs)?));
        Ok(())
    }

    pub fn wait_for_oldest(&mut self) -> Result<()> {
        self.under_way.first_mut().map_or(Ok(()), |(_, copy)| copy.wait().map(drop))
    }

    pub fn take_finished(&mut self, pool: &mut KvPool) -> Result<Vec<Transfer>> {
        let mut finished = Vec::new();
        for (transfer, mut copy) in std::mem::take(&mut self.under_way) {
            let Some(time) = copy.poll()? else {
                self.under_way.push((transfer, copy));
                continue;
            };
            match transfer.direction() {
                Direction::Store => self.times.store += time,
                Direction::Restore => self.times.restore += time,
            }
            if (self.fault, transfer.direction()) == (Some(Fault::CorruptRestore), Direction::Restore) {
                transfer.copies().iter().try_for_each(|copy| self.corrupt(pool, copy.device.0))?;
            }
            finished.push(transfer);
        }
        Ok(finished)
    }

    /// Flips the highest exponent bit of a block's first number, which is a key of the first layer.
    fn corrupt(&self, pool: &mut KvPool, block: u32) -> Result<()> {
        let mut bytes = pool.read_block(block)?;
        bytes[self.layout.dtype.bytes() - 1] ^= 0x40;
        pool.write_block(block, &bytes)
    }
}
