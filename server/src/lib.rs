//! Rekindle's OpenAI-compatible HTTP API.
