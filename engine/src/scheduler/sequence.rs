//! The scheduler's record of one request.

use rekindle_kvcache::{BlockKey, WorkflowId};

use crate::executor::{Admission, SequenceId};

/// A sequence of tokens, of which some are not yet computed.
#[derive(Debug)]
pub struct Sequence {
    pub(super) id: SequenceId,
    /// The prompt, then the output.
    pub(super) tokens: Vec<u32>,
    pub(super) prompt_len: usize,
    pub(super) max_len: usize,
    pub(super) workflow: WorkflowId,
    /// Whether the prefetch policy has been told that it waits.
    pub(super) has_waited: bool,
    /// Set when it first leaves the queue, and kept through preemptions.
    pub(super) admission: Option<Admission>,
    /// The positions whose logits the executor has yet to see, which the cache must therefore not supply.
    unseen: std::ops::Range<usize>,
    root: BlockKey,
    /// The keys of the leading whole blocks, hashed when they are first needed.
    keys: Vec<BlockKey>,
}

impl Sequence {
    /// A sequence that starts as `prompt`, and ends at the latest when it has `max_len` tokens.
    pub fn new(id: SequenceId, prompt: Vec<u32>, cache_salt: Option<&str>, max_len: usize) -> Self {
        let root = BlockKey::root(cache_salt);
        Self {
            id,
            prompt_len: prompt.len(),
            tokens: prompt,
            max_len,
            workflow: WorkflowId::default(),
            has_waited: false,
            admission: None,
            unseen: 0..0,
            root,
            keys: Vec::new(),
        }
    }

    /// Makes it a step of the named workflow, if there is a name.
    pub fn in_workflow(self, name: Option<&str>) -> Self {
        Self { workflow: name.map(WorkflowId::named).unwrap_or_default(), ..self }
    }

    /// Has every position of the prompt computed at least once, cached or not, so that the executor sees its logits.
    pub fn scoring_prompt(mut self) -> Self {
        self.unseen = 0..self.tokens.len();
        self
    }

    /// How many leading tokens may come from the cache. The last never does, since its logits give the next token.
    pub(super) fn reusable(&self) -> usize {
        if self.unseen.is_empty() { self.tokens.len() - 1 } else { self.unseen.start }
    }

    pub(super) fn note_computed(&mut self, end: usize) {
        self.unseen.start = self.unseen.start.max(end);
    }

    /// The keys of the whole blocks among the first `tokens` tokens.
    pub(super) fn keys(&mut self, tokens: usize, block_size: usize) -> &[BlockKey] {
        let blocks = tokens / block_size;
        for block in self.tokens.chunks_exact(block_size).take(blocks).skip(self.keys.len()) {
            self.keys.push(self.keys.last().unwrap_or(&self.root).child(block));
        }
        &self.keys[..blocks]
    }
}
