//! The copies that the cache asks the engine for.

use crate::BlockId;

/// Which way blocks travel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From the device to the host.
    Store,
    /// From the host to the device.
    Restore,
}

/// One block's place in each tier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockCopy {
    /// Its place on the device.
    pub device: BlockId,
    /// Its place on the host.
    pub host: BlockId,
}

/// Copies that complete together. Both ends of each stay reserved until this is handed back to
/// [`Cache::finish`](crate::Cache::finish); it cannot be cloned, so that happens once. Transfers may finish in any order.
#[derive(Debug)]
#[must_use = "its blocks stay reserved until the cache gets it back"]
pub struct Transfer {
    pub(crate) direction: Direction,
    pub(crate) copies: Vec<BlockCopy>,
    pub(crate) failed: Vec<BlockCopy>,
}

impl Transfer {
    /// A long chain travels in several transfers, so that its restore can follow right behind the store that makes
    /// room for it.
    pub(crate) const MAX_BLOCKS: usize = 128;

    /// Which way the blocks travel.
    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// The blocks to copy.
    pub fn copies(&self) -> &[BlockCopy] {
        &self.copies
    }

    /// Notes that one of its copies did not leave the source's bytes in the target.
    pub fn fail(&mut self, copy: BlockCopy) {
        self.failed.push(copy);
    }
}
