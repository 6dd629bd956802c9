//! Recorded traffic, as the ids of its prompts' blocks: how much of it could be reused, and how much a cache reuses.

mod mooncake;
mod replay;
mod stats;
#[cfg(test)]
mod tests;
mod weka;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use replay::{ReplayFlags, Replays};
use rustc_hash::FxHashMap;
pub use stats::TraceStats;

use crate::LabError;
use crate::input::{TextFile, Whole};

/// No request is longer than this, so that sums of lengths cannot overflow.
const MAX_TOKENS: u64 = 1 << 32;
/// In seconds. It admits Unix times.
const MAX_TIME: f64 = 1e10;

/// Requests, and which blocks of their prompts are equal.
#[derive(Debug, Clone, PartialEq)]
pub struct Trace {
    /// Tokens in a block.
    pub block_size: usize,
    /// In order of arrival, and on a tie in the order of the files. There is at least one.
    pub requests: Vec<TraceRequest>,
    /// The number of distinct blocks.
    pub distinct_blocks: usize,
}

/// One request of a trace.
#[derive(Debug, Clone, PartialEq)]
pub struct TraceRequest {
    /// Counts from 0, if the trace tells conversations apart.
    pub conversation: Option<usize>,
    pub arrival: Duration,
    /// The time since the conversation's previous answer ended, if the trace tells it.
    pub think: Option<Duration>,
    pub input_tokens: usize,
    pub output_tokens: usize,
    /// The prompt's whole blocks. Its other tokens are like no other request's.
    pub blocks: Vec<TraceBlock>,
}

/// A block together with everything before it. Ids count from 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TraceBlock(pub u32);

impl TraceBlock {
    fn index(self) -> usize {
        self.0 as usize
    }
}

impl Trace {
    /// Reads a Mooncake trace, a WEKA conversation, or a folder of WEKA conversations that all start at time 0.
    pub fn read(path: &Path) -> Result<Self, LabError> {
        let mut reader = Reader::default();
        if path.is_dir() {
            conversation_files(path)?.iter().try_for_each(|path| weka::read(&TextFile::read(path)?, &mut reader))?;
        } else {
            let file = TextFile::read(path)?;
            let read = if file.text.contains("\"input_length\"") || !file.text.contains("\"requests\"") {
                mooncake::read
            } else {
                weka::read
            };
            read(&file, &mut reader)?;
        }
        let Reader { block_size: Some(block_size), mut requests, ids, .. } = reader else {
            return Err(LabError::file(path, "it holds no request"));
        };
        requests.sort_by_key(|request| request.arrival);
        Ok(Self { block_size, requests, distinct_blocks: ids.len() })
    }

    /// The whole blocks of all prompts.
    pub fn total_blocks(&self) -> usize {
        self.requests.iter().map(|request| request.blocks.len()).sum()
    }
}

fn conversation_files(folder: &Path) -> Result<Vec<PathBuf>, LabError> {
    let entries = std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(|error| LabError::file(folder, error))?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.') && (name.ends_with(".json") || name.ends_with(".json.gz"))
    });
    paths.sort();
    if paths.is_empty() {
        return Err(LabError::file(
            folder,
            "the folder has no WEKA conversation (*.json); for a Mooncake trace, name its file",
        ));
    }
    Ok(paths)
}

/// A request as a file gives it, checked.
struct Recorded {
    arrival: Duration,
    think: Option<Duration>,
    input_tokens: usize,
    output_tokens: usize,
    hash_ids: Vec<Whole>,
}

impl Recorded {
    fn new(
        arrival_s: f64,
        think_s: Option<f64>,
        input: Whole,
        output: Whole,
        hash_ids: Vec<Whole>,
    ) -> Result<Self, String> {
        let time = |seconds: f64| match seconds {
            0.0..=MAX_TIME => Ok(Duration::from_secs_f64(seconds)),
            _ => Err(format!("a time of {seconds:?} s is not from 0 to {MAX_TIME:e}")),
        };
        let length = |Whole(tokens)| match tokens {
            0..=MAX_TOKENS => Ok(tokens as usize),
            _ => Err(format!("a length of {tokens} tokens is more than the limit of {MAX_TOKENS}")),
        };
        let (arrival, think) = (time(arrival_s)?, think_s.map(time).transpose()?);
        Ok(Self { arrival, think, input_tokens: length(input)?, output_tokens: length(output)?, hash_ids })
    }
}

/// What a block's id in a file counts from: the block before it, or else the start of a prompt in some scope.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Parent {
    Block(TraceBlock),
    /// Within one file, or across all of them.
    Start(Option<usize>),
}

#[derive(Default)]
struct Reader {
    /// Known once there is a request.
    block_size: Option<usize>,
    requests: Vec<TraceRequest>,
    ids: FxHashMap<(Parent, Whole), TraceBlock>,
    conversations: usize,
}

impl Reader {
    fn add(
        &mut self,
        recorded: Recorded,
        block_size: usize,
        conversation: Option<usize>,
        scope: Option<usize>,
    ) -> Result<(), String> {
        let Recorded { arrival, think, input_tokens, output_tokens, hash_ids } = recorded;
        let expected = *self.block_size.get_or_insert(block_size);
        if block_size != expected {
            return Err(format!("blocks have {block_size} tokens here, and {expected} in the files before"));
        }
        if hash_ids.len() > input_tokens.div_ceil(block_size) || hash_ids.len() < input_tokens / block_size {
            let ids = hash_ids.len();
            return Err(format!(
                "{ids} hash_ids do not suit a prompt of {input_tokens} tokens in blocks of {block_size}"
            ));
        }
        let chain = hash_ids[..input_tokens / block_size].iter().scan(Parent::Start(scope), |parent, &id| {
            let fresh = TraceBlock(self.ids.len() as u32);
            let block = *self.ids.entry((*parent, id)).or_insert(fresh);
            *parent = Parent::Block(block);
            Some(block)
        });
        let blocks = chain.collect();
        self.requests.push(TraceRequest { conversation, arrival, think, input_tokens, output_tokens, blocks });
        Ok(())
    }
}
