//! Rekindle's scheduler, sampler and engine thread.
