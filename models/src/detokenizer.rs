//! Text from tokens that arrive one at a time.

use std::sync::Arc;

use crate::tokenizer::Tokenizer;

/// Turns the tokens that follow a prompt into pieces of text. No piece ends inside a character.
pub struct Detokenizer {
    tokenizer: Arc<Tokenizer>,
    skip_special: bool,
    /// No token has been shown yet, in the prompt or since.
    at_start: bool,
    /// The first bytes, at most three, of a character that the next token may complete.
    pending: Vec<u8>,
}

impl Detokenizer {
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], skip_special: bool) -> Self {
        let at_start = prompt.iter().all(|&id| skip_special && tokenizer.is_special(id));
        Self { tokenizer, skip_special, at_start, pending: Vec::new() }
    }

    /// The text that `id` completes, which may be none. Bytes that can never be a character become U+FFFD at once.
    pub fn push(&mut self, id: u32) -> String {
        if self.skip_special && self.tokenizer.is_special(id) {
            return String::new();
        }
        let mut bytes = self.tokenizer.token_bytes(id);
        if !bytes.is_empty() && std::mem::take(&mut self.at_start) && self.loses_opening_space(id, &bytes) {
            bytes.remove(0);
        }
        self.pending.append(&mut bytes);
        let complete = self.pending.len() - unfinished_bytes(&self.pending);
        String::from_utf8_lossy(self.pending.drain(..complete).as_slice()).into_owned()
    }

    /// U+FFFD if the output ended inside a character, and else nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }

    fn loses_opening_space(&self, id: u32, bytes: &[u8]) -> bool {
        let as_first = self.tokenizer.decode(&[id], false).unwrap_or_default();
        bytes.strip_prefix(b" ") == Some(as_first.as_bytes())
    }
}

/// How many of the last bytes are a valid start of a character.
fn unfinished_bytes(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    match str::from_utf8(tail) {
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}
