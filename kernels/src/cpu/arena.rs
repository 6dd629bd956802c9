//! Memory for weights. Most matrices are too small for huge pages of their own, so they share large mappings.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytemuck::Pod;

use super::Mapping;
use crate::Result;

const SLAB_BYTES: usize = 256 << 20;
const CACHE_LINE: usize = 64;

/// Hands out consecutive regions of a slab, which is unmapped when the last of them is dropped.
#[derive(Default)]
pub struct Arena {
    /// The newest slab, and how much of it is taken.
    open: Mutex<(Weak<Mapping>, usize)>,
}

/// Zeroed bytes with one owner, aligned to a cache line.
pub struct Region {
    slab: Arc<Mapping>,
    offset: usize,
    bytes: usize,
}

impl Arena {
    pub fn allocate(&self, bytes: usize) -> Result<Region> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let (slab, offset) = match open.0.upgrade() {
            Some(slab) if open.1 + bytes <= slab.bytes() => (slab, open.1),
            _ => (Arc::new(Mapping::new("the model's weights", bytes.max(SLAB_BYTES), 1)?), 0),
        };
        *open = (Arc::downgrade(&slab), (offset + bytes).next_multiple_of(CACHE_LINE));
        Ok(Region { slab, offset, bytes })
    }
}

impl Region {
    #[inline(always)]
    pub fn items<T: Pod>(&self) -> &[T] {
        // SAFETY: regions do not overlap, and this one is written only through `items_mut`.
        bytemuck::cast_slice(unsafe { self.slab.part::<u8>(self.offset, self.bytes) })
    }

    pub fn items_mut<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: regions do not overlap, and the borrow of this one is exclusive.
        bytemuck::cast_slice_mut(unsafe { self.slab.part_mut::<u8>(self.offset, self.bytes) })
    }
}
