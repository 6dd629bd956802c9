//! End-to-end tests of the binary, on loopback.

mod check;
#[cfg(feature = "cuda")]
mod cuda;
mod harness;
mod startup;
