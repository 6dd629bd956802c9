//! End-to-end tests of the binary, on loopback.

mod benches;
mod check;
#[cfg(feature = "cuda")]
mod cuda;
mod fleet;
mod foreign;
mod harness;
mod policies;
mod probes;
mod serving;
mod startup;
mod stream_probe;
