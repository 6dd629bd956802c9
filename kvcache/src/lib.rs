//! The bookkeeping of a paged KV cache with a device tier and a host tier.
//!
//! This crate knows no tensor, thread, socket or clock. It decides which block holds what, and hands out the
//! [`Transfer`]s that the engine must carry out, so a live server and a simulation run the same code.
//!
//! Invariants, which [`Cache::audit`] checks:
//! - A block has a key only once its KV is computed or on its way from the host, and never changes from then on.
//! - The device holds a key only if it holds the key's parent.
//! - A block that a [`Lease`] holds or a copy touches is never reused.
//! - A block whose copy failed loses its key before anything can read it.
//! - A policy only orders the blocks that may be evicted, or names chains to prefetch, so a bad one loses hits and
//!   corrupts nothing.

mod cache;
mod event;
mod key;
mod policy;
mod prefetch;
mod tier;
mod transfer;

pub use cache::{Cache, CacheStats, Fetcher, Hit, Lease, Room, TierConfig, TierStats};
pub use event::{CacheEvent, Change, Source, TierName};
pub use key::BlockKey;
pub use policy::{Block, EvictionPolicy, Foresight, Policies, Ranking, UnknownPolicy};
pub use prefetch::{PrefetchPolicy, Visit, WorkflowId};
pub use tier::BlockId;
pub use transfer::{BlockCopy, Direction, Transfer};
