//! Models: from a name to a tokenizer, a chat template and a decoder.
//!
//! [`Model::open`] finds a model's files and checks them against each other, without reading a weight.
//!
//! Invariants:
//! - What the decoder would compute wrongly is refused by name. No setting that bears on the logits is ignored.

// Until the decoder lands, nothing reads the weights.
#![expect(dead_code)]

mod config;
mod detokenizer;
mod dummy;
mod error;
mod files;
mod generation;
mod hub;
mod model;
mod rope;
mod template;
mod tokenizer;
mod weights;

pub use config::{Architecture, ModelConfig};
pub use detokenizer::Detokenizer;
pub use error::ModelError;
pub use generation::GenerationDefaults;
pub use model::{Model, ModelOptions};
pub use template::{ChatInput, ChatTemplate};
pub use tokenizer::Tokenizer;
