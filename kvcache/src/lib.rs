//! Rekindle's KV block bookkeeping and cache policies.
