//! Rekindle's model loading, tokenizing and decoder.
