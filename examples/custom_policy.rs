//! All of `rekindle`, with two more policies. `seasoned` evicts as LRU does, but a block that has been reused seems
//! younger. `eager` restores a request's blocks as soon as it arrives.
//!
//! ```text
//! cargo build --release --example custom_policy
//! target/release/examples/custom_policy trace replay TRACE --policy lru,seasoned,belady
//! target/release/examples/custom_policy serve --eviction-policy seasoned --prefetch-policy eager
//! ```

use std::collections::HashSet;
use std::process::ExitCode;
use std::time::Duration;

use rekindle::policy::{Block, BlockKey, EvictionPolicy, Fetcher, Policies, PrefetchPolicy, Ranking, Visit};

#[derive(Default)]
struct Seasoned {
    /// How much younger a reused block seems, on the clock of `Block::last_use`.
    head_start: u64,
    reused: HashSet<BlockKey>,
    candidates: Ranking<u64>,
}

impl EvictionPolicy for Seasoned {
    fn add_candidate(&mut self, block: &Block, _now: Duration) {
        let head_start = if self.reused.contains(&block.key) { self.head_start } else { 0 };
        self.candidates.insert(block.key, block.last_use + head_start);
    }

    fn remove_candidate(&mut self, block: &Block) {
        self.candidates.remove(block.key);
    }

    fn victim(&mut self, _now: Duration) -> Option<BlockKey> {
        self.candidates.lowest()
    }

    fn on_hit(&mut self, block: &Block, _now: Duration) {
        self.reused.insert(block.key);
    }

    fn on_remove(&mut self, block: &Block, _now: Duration) {
        self.reused.remove(&block.key);
    }
}

struct Eager;

impl PrefetchPolicy for Eager {
    fn on_arrival(&mut self, request: &Visit<'_>, cache: &mut Fetcher<'_>) {
        if cache.lookup(request.keys).host > 0 {
            cache.fetch(request.keys);
        }
    }
}

fn main() -> ExitCode {
    let mut policies = Policies::default();
    policies.register_eviction("seasoned", |blocks| Seasoned { head_start: 4 * blocks as u64, ..Seasoned::default() });
    policies.register_prefetch("eager", || Eager);
    rekindle::run_command_line(&policies)
}
