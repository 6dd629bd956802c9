//! Memory that several threads write at once, each in a part of its own.

use std::marker::PhantomData;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use crate::{Error, Result};

/// A slice that hands out mutable parts through a shared reference.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only moves access to separate items onto other threads.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that overlaps this one may be in use while it is.
    #[inline(always)]
    pub unsafe fn part(&self, offset: usize, len: usize) -> &'a mut [T] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range is in bounds, and the caller rules out overlap.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}

/// Zeroed memory, aligned to a page, that takes up pages only as they are touched.
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Reserves `count` items of `size` bytes.
    pub fn new(what: &'static str, count: usize, size: usize) -> Result<Self> {
        let map = match count.checked_mul(size) {
            Some(bytes) => MmapOptions::new().len(bytes).no_reserve_swap().map_anon(),
            None => Err(std::io::ErrorKind::OutOfMemory.into()),
        };
        let map = map.map_err(|source| Error::Memory { what, bytes: count as u128 * size as u128, source })?;
        // Streaming through small pages misses the TLB every 4 KiB. The advice is optional, so a refusal is no error.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(map.into()))
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// All of it, as items of one type.
    pub fn all_mut<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: the borrow is exclusive.
        unsafe { self.part_mut(0, self.bytes() / size_of::<T>()) }
    }

    /// The `len` items from item `offset` on.
    ///
    /// # Safety
    /// Nothing may write to them while the slice is in use.
    #[inline(always)]
    pub unsafe fn part<T: Pod>(&self, offset: usize, len: usize) -> &[T] {
        // SAFETY: the range is in bounds and aligned, any bits are a valid `T`, and the caller rules out writes.
        unsafe { std::slice::from_raw_parts(self.address(offset, len), len) }
    }

    /// # Safety
    /// Nothing else may read or write these items while the slice is in use.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part_mut<T: Pod>(&self, offset: usize, len: usize) -> &mut [T] {
        // SAFETY: as in `part`, and the caller rules out every other access.
        unsafe { std::slice::from_raw_parts_mut(self.address(offset, len), len) }
    }

    #[inline(always)]
    fn address<T>(&self, offset: usize, len: usize) -> *mut T {
        let items = self.bytes() / size_of::<T>();
        assert!(offset <= items && len <= items - offset);
        self.0.as_mut_ptr().cast::<T>().wrapping_add(offset)
    }
}
