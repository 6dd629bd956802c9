//! Policies by name.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::arc::AdaptiveReplacement;
use super::ember::Ember;
use super::fifo::Fifo;
use super::lfu::Lfu;
use super::lru::Lru;
use super::s3_fifo::S3Fifo;
use super::{EvictionPolicy, Foresight};
use crate::PrefetchPolicy;
use crate::prefetch::{Forecaster, OnDemand, Queued, Rule};

type EvictionFactory = Arc<dyn Fn(usize) -> Box<dyn EvictionPolicy> + Send + Sync>;
type PrefetchFactory = Arc<dyn Fn() -> Box<dyn PrefetchPolicy> + Send + Sync>;

/// The policies that can be chosen by name. The default holds the built-in ones.
#[derive(Clone)]
pub struct Policies {
    eviction: BTreeMap<String, EvictionFactory>,
    prefetch: BTreeMap<String, PrefetchFactory>,
}

/// A name that no policy has.
#[derive(Debug, thiserror::Error)]
#[error("{problem}; choose one of: {known}")]
pub struct UnknownPolicy {
    problem: String,
    known: String,
}

impl UnknownPolicy {
    fn new<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Self {
        let problem = if (kind, name) == ("eviction", Foresight::POLICY) {
            format!("{name} must know the future, so it runs only in trace replays and in virtual time")
        } else {
            format!("there is no {kind} policy named {name:?}")
        };
        Self { problem, known: known.collect::<Vec<_>>().join(", ") }
    }
}

impl Default for Policies {
    fn default() -> Self {
        let mut policies = Self { eviction: BTreeMap::new(), prefetch: BTreeMap::new() };
        policies.register_eviction("lru", |_| Lru::default());
        policies.register_eviction("fifo", |_| Fifo::default());
        policies.register_eviction("lfu", |_| Lfu::default());
        policies.register_eviction("arc", AdaptiveReplacement::new);
        policies.register_eviction("ember", Ember::new);
        policies.register_eviction("s3-fifo", S3Fifo::new);
        policies.register_prefetch("none", || OnDemand);
        policies.register_prefetch("queued", || Queued);
        policies.register_prefetch("decayed", || Forecaster::new(Rule::DECAYED));
        policies.register_prefetch("multistep", || Forecaster::new(Rule::MULTISTEP));
        policies.register_prefetch("utility", || Forecaster::new(Rule::UTILITY));
        policies
    }
}

impl Policies {
    /// Adds an eviction policy, or replaces the one of that name. `make` is given the tier's capacity in blocks.
    pub fn register_eviction<P: EvictionPolicy + 'static>(
        &mut self,
        name: &str,
        make: impl Fn(usize) -> P + Send + Sync + 'static,
    ) {
        self.eviction.insert(name.to_owned(), Arc::new(move |capacity| Box::new(make(capacity))));
    }

    /// The eviction policies' names, in order.
    pub fn eviction_names(&self) -> impl Iterator<Item = &str> {
        self.eviction.keys().map(String::as_str)
    }

    /// Makes the named eviction policy for a tier of `capacity` blocks.
    pub fn eviction(&self, name: &str, capacity: usize) -> Result<Box<dyn EvictionPolicy>, UnknownPolicy> {
        let make =
            self.eviction.get(name).ok_or_else(|| UnknownPolicy::new("eviction", name, self.eviction_names()))?;
        Ok(make(capacity))
    }

    /// Adds a prefetch policy, or replaces the one of that name.
    pub fn register_prefetch<P: PrefetchPolicy + 'static>(
        &mut self,
        name: &str,
        make: impl Fn() -> P + Send + Sync + 'static,
    ) {
        self.prefetch.insert(name.to_owned(), Arc::new(move || Box::new(make())));
    }

    /// The prefetch policies' names, in order.
    pub fn prefetch_names(&self) -> impl Iterator<Item = &str> {
        self.prefetch.keys().map(String::as_str)
    }

    /// Makes the named prefetch policy.
    pub fn prefetch(&self, name: &str) -> Result<Box<dyn PrefetchPolicy>, UnknownPolicy> {
        let make =
            self.prefetch.get(name).ok_or_else(|| UnknownPolicy::new("prefetch", name, self.prefetch_names()))?;
        Ok(make())
    }
}

impl fmt::Debug for Policies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.eviction_names()).entries(self.prefetch_names()).finish()
    }
}
