//! Rekindle's probes and benchmarks.
