//! Splitting an answer's text into thinking, content and tool calls, as it arrives.
//!
//! The parsers see text and not tokens, and hold back whatever may yet turn out to be a marker. So the result does not
//! depend on where the text was cut.

#[cfg(test)]
mod fuzz;
mod reasoning;
#[cfg(test)]
mod tests;
mod tool_calls;

use std::str::FromStr;

use reasoning::ReasoningParser;
pub(crate) use reasoning::{THINK_CLOSE, THINK_OPEN, Thinking};
use tool_calls::ToolCallParser;
pub(crate) use tool_calls::{CALL_CLOSE, CALL_OPEN};

/// How a model writes tool calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ToolCallFormat {
    /// In no way that we know.
    None,
    /// `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Qwen2.5 and Qwen3 do.
    Hermes,
}

/// How a model sets its thinking apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReasoningFormat {
    /// It does not.
    None,
    /// `<think>...</think>` before the answer.
    Qwen3,
}

impl ToolCallFormat {
    pub(crate) fn of_template(source: &str) -> Self {
        // Qwen3-Coder has the same markers around XML.
        if source.contains(CALL_OPEN) && !source.contains("<function=") { Self::Hermes } else { Self::None }
    }
}

impl ReasoningFormat {
    pub(crate) fn of_template(source: &str) -> Self {
        if source.contains(THINK_OPEN) || source.contains(THINK_CLOSE) { Self::Qwen3 } else { Self::None }
    }
}

impl FromStr for ToolCallFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "hermes" => Ok(Self::Hermes),
            "none" => Ok(Self::None),
            _ => Err("expected hermes or none"),
        }
    }
}

impl FromStr for ReasoningFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "qwen3" | "deepseek_r1" => Ok(Self::Qwen3),
            "none" => Ok(Self::None),
            _ => Err("expected qwen3, deepseek_r1 or none"),
        }
    }
}

/// A stretch of an answer, sorted.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Parts {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

/// A tool call, or a later piece of one.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Call {
    /// The call's place in the answer.
    pub index: usize,
    /// Only the first piece has it.
    pub name: Option<String>,
    pub arguments: String,
}

impl Parts {
    pub fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.content.is_empty() && self.calls.is_empty()
    }

    fn push_call(&mut self, piece: Call) {
        match self.calls.last_mut() {
            Some(call) if call.index == piece.index => call.arguments.push_str(&piece.arguments),
            _ => self.calls.push(piece),
        }
    }
}

/// Sorts one answer. Thinking comes off first, so a call that the model only thinks about is not made.
#[derive(Clone)]
pub(crate) struct Parser {
    reasoning: ReasoningParser,
    keeps_reasoning: bool,
    calls: Option<ToolCallParser>,
}

impl Parser {
    /// Calls past the first `most_calls` are dropped. With none allowed, their markers are content like any other text.
    pub fn new(thinking: Thinking, keeps_reasoning: bool, most_calls: usize) -> Self {
        let calls = (most_calls > 0).then(|| ToolCallParser::new(most_calls));
        Self { reasoning: ReasoningParser::new(thinking), keeps_reasoning, calls }
    }

    /// Adds to `parts` whatever is settled once `text` has come. After the last text, nothing is held back.
    pub fn push(&mut self, text: &str, is_last: bool, parts: &mut Parts) {
        let (thought, answer) = self.reasoning.push(text, is_last);
        if self.keeps_reasoning {
            parts.reasoning.push_str(&thought);
        }
        match &mut self.calls {
            Some(calls) => calls.push(&answer, is_last, parts),
            None => parts.content.push_str(&answer),
        }
    }

    pub fn has_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(ToolCallParser::has_calls)
    }

    /// The opening markers that this parser looks for.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        (!self.reasoning.is_over()).then_some(THINK_OPEN).into_iter().chain(self.calls.as_ref().map(|_| CALL_OPEN))
    }
}

/// Whether `text` only lengthens the `padding` that `held` ends in. That settles nothing, and to search all that is held
/// again for each token would take quadratic time on a model that is stuck on whitespace.
fn is_more_padding(held: &str, text: &str, padding: fn(char) -> bool) -> bool {
    held.ends_with(padding) && text.chars().all(padding)
}

/// The length of `text` without the start of `marker` that it may end in, and without the `padding` before that.
fn settled_len(text: &str, marker: &str, padding: fn(char) -> bool) -> usize {
    let partial = (1..marker.len()).rev().find(|&len| text.ends_with(&marker[..len])).unwrap_or(0);
    text[..text.len() - partial].trim_end_matches(padding).len()
}
