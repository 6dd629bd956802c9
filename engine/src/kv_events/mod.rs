//! `--kv-events-config`: tells routers what each tier holds, over ZeroMQ and in vLLM's format.

mod config;
mod sockets;
mod wire;

use std::time::SystemTime;

pub use config::KvEventsConfig;
use sockets::Sockets;
use wire::Ledger;

use crate::StartError;
use crate::scheduler::Changes;

pub(crate) struct Publisher {
    ledger: Ledger,
    sockets: Sockets,
}

impl Publisher {
    pub fn open(config: &KvEventsConfig) -> Result<Self, StartError> {
        Ok(Self { ledger: Ledger::default(), sockets: Sockets::open(config)? })
    }

    /// It never waits.
    pub fn publish(&mut self, changes: Changes) {
        for batch in self.ledger.translate(changes) {
            self.sockets.send(&wire::encode(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), &batch));
        }
    }
}
