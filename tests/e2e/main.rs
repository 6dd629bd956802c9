//! End-to-end tests of the binary, on loopback.

mod check;
mod harness;
mod startup;
