//! What the hardware can do at best, measured, so that a speed can be given as a share of its bound.

use crate::{Backend, Result, cpu};

/// The device's limits.
#[derive(Debug, Clone, Copy)]
pub struct Ceilings {
    /// How fast all threads together read memory that is not cached. This bounds decoding.
    pub memory_bytes_per_s: f64,
    /// How fast they multiply and add, each counted as one operation. This bounds prefill.
    pub flops_per_s: f64,
    /// How fast one plain copy moves bytes between the tiers. This bounds a restore.
    pub copy_bytes_per_s: f64,
}

/// Measures the limits, in about a second. Nothing else should be running.
pub fn ceilings(backend: &Backend) -> Result<Ceilings> {
    cpu::ceilings(backend.cpu())
}
