//! `--kv-event-log`: every change in the cache's contents, as JSON Lines.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use rekindle_kvcache::{CacheEvent, Change, Source, TierName};
use serde_json::{Value, json};

use crate::{EngineInfo, StartError};

const FORMAT_VERSION: u32 = 1;

pub(crate) struct EventLog {
    path: PathBuf,
    /// Gone after a failed write: a log with a hole would mislead, and requests should not fail for it.
    file: Option<BufWriter<File>>,
}

impl EventLog {
    /// Appends, so that a restart loses nothing.
    pub fn open(path: &Path) -> Result<Self, StartError> {
        let file = File::options().create(true).append(true).open(path).map_err(|error| {
            StartError::Settings(format!("cannot write the --kv-event-log {}: {error}", path.display()))
        })?;
        Ok(Self { path: path.to_owned(), file: Some(BufWriter::new(file)) })
    }

    /// Notes that the events after this one describe a new, empty cache.
    pub fn start(&mut self, info: &EngineInfo) {
        self.write([json!({
            "event": "started",
            "format_version": FORMAT_VERSION,
            "block_size": info.kv_layout.block_size,
            "block_bytes": info.kv_layout.block_bytes(),
            "device_blocks": info.device_blocks,
            "host_blocks": info.host_blocks,
        })]);
    }

    pub fn append(&mut self, events: &[CacheEvent]) {
        self.write(events.iter().map(line));
    }

    fn write(&mut self, lines: impl IntoIterator<Item = Value>) {
        let Some(file) = &mut self.file else { return };
        let written: io::Result<()> = lines.into_iter().try_for_each(|line| writeln!(file, "{line}"));
        if let Err(error) = written.and_then(|()| file.flush()) {
            tracing::error!("the event log {} ends here: {error}", self.path.display());
            self.file = None;
        }
    }
}

fn line(&CacheEvent { time, tier, change }: &CacheEvent) -> Value {
    let (event, block) = match change {
        Change::Added(block, Source::Computed) => ("computed", Some(block)),
        Change::Added(block, Source::Stored) => ("stored", Some(block)),
        Change::Added(block, Source::Restored) => ("restored", Some(block)),
        Change::Added(block, Source::Prefetched) => ("prefetched", Some(block)),
        Change::Evicted(block) => ("evicted", Some(block)),
        Change::Cleared => ("cleared", None),
    };
    let tier = match tier {
        TierName::Device => "device",
        TierName::Host => "host",
    };
    let mut line = json!({ "event": event, "time_s": time.as_secs_f64(), "tier": tier });
    if let Some(block) = block {
        line["block"] = block.key.to_string().into();
        line["parent"] = block.parent.map(|key| key.to_string()).into();
        line["depth"] = block.depth.into();
    }
    line
}
