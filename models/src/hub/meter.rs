//! Shows one download on standard error, and remembers the size that the hub announced.

use std::sync::OnceLock;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

/// A smaller download is over before anybody could read about it.
const ANNOUNCED_BYTES: u64 = 1 << 20;

pub(super) struct Meter {
    file: String,
    bar: OnceLock<ProgressBar>,
}

impl Meter {
    pub fn new(file: String) -> Self {
        Self { file, bar: OnceLock::new() }
    }

    fn start(&self, bytes: u64) -> ProgressBar {
        if bytes >= ANNOUNCED_BYTES {
            tracing::info!("downloading {} ({})", self.file, HumanBytes(bytes));
        }
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
        ProgressBar::new(bytes).with_style(style.expect("the template is well formed"))
    }

    /// The size that the hub announced, if it did.
    pub fn finish(&self) -> Option<u64> {
        let bar = self.bar.get()?;
        bar.finish_and_clear();
        bar.length().filter(|&bytes| bytes > 0)
    }
}

impl ProgressHandler for Meter {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match (event, self.bar.get()) {
            (DownloadEvent::Start { total_bytes, .. }, _) => _ = self.bar.get_or_init(|| self.start(*total_bytes)),
            (DownloadEvent::Progress { files }, Some(bar)) => {
                files.iter().for_each(|file| bar.set_position(file.bytes_completed));
            }
            (DownloadEvent::AggregateProgress { bytes_completed, .. }, Some(bar)) => bar.set_position(*bytes_completed),
            _ => {}
        }
    }
}
