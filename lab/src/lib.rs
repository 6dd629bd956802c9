//! Rekindle's laboratory: probes, benchmarks and studies, and the reports that they write.
//!
//! A [`workload`] says what is asked and when, and knows no transport. A [`report`] says what came of it, as text or
//! as one self-contained page.
//!
//! - A seed fixes a workload's lengths and times, and a nonce fixes its tokens.
//! - Text from a model, a server or a file stays text in every output.

mod error;
pub mod report;
pub mod workload;

pub use error::LabError;
