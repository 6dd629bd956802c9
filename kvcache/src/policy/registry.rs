//! Policies by name.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::EvictionPolicy;
use super::lru::Lru;
use super::s3_fifo::S3Fifo;

type EvictionFactory = Arc<dyn Fn(usize) -> Box<dyn EvictionPolicy> + Send + Sync>;

/// The policies that can be chosen by name. The default holds the built-in ones.
#[derive(Clone)]
pub struct Policies {
    eviction: BTreeMap<String, EvictionFactory>,
}

/// A name that no policy has.
#[derive(Debug, thiserror::Error)]
#[error("there is no policy named {name:?}; choose one of: {known}")]
pub struct UnknownPolicy {
    name: String,
    known: String,
}

impl Default for Policies {
    fn default() -> Self {
        let mut policies = Self { eviction: BTreeMap::new() };
        policies.register_eviction("lru", |_| Lru::default());
        policies.register_eviction("s3-fifo", S3Fifo::new);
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
        let make = self.eviction.get(name).ok_or_else(|| UnknownPolicy {
            name: name.to_owned(),
            known: self.eviction_names().collect::<Vec<_>>().join(", "),
        })?;
        Ok(make(capacity))
    }
}

impl fmt::Debug for Policies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.eviction_names()).finish()
    }
}
