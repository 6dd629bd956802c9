//! End-to-end tests of the binary, on loopback.

mod harness;
mod startup;
