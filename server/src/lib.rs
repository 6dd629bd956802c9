//! Rekindle's HTTP API: OpenAI's routes and wire format, with vLLM's additions.
//!
//! A request is read, templated, tokenized and submitted on a blocking thread. The route then hands its choices to
//! `reply`, which feeds each choice's events to a writer and sends what the writer has gathered: after every event
//! for a stream, once at the end otherwise.
//!
//! Invariants:
//! - Whatever can be refused is refused before the first byte of a reply, and names the field at fault.
//! - A stream joins to the plain reply, because one writer makes both.
//! - The reply owns its generations, so a client that leaves aborts them.
//! - What requests hold is bounded: for each by `limits`, and for all together by `memory` and `blocking`.
//! - No prompt, output or key reaches the log.

mod access;
mod app;
mod blocking;
mod body;
mod constraint;
mod conversation;
mod error;
mod limits;
mod listener;
mod logprobs;
mod memory;
mod options;
mod parsers;
mod reply;
mod routes;
mod server;
mod shutdown;
mod tools;
mod usage;

pub use access::ApiKey;
pub use parsers::{ReasoningFormat, ToolCallFormat};
pub use server::{ServeError, Server, ServerConfig};
