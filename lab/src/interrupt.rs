//! Ctrl-C as a request to stop early and keep what is finished.

use tokio::sync::watch;

use crate::report::{Report, Tone};

/// What a shell reports for a process that Ctrl-C ended.
pub(crate) const EXIT_CODE: u8 = 130;

/// Tells work on any thread that it should stop. The default never does.
#[derive(Debug, Clone, Default)]
pub struct Interrupt(watch::Sender<bool>);

impl Interrupt {
    /// Comes with the first Ctrl-C. A second one ends the process, in case a run does not.
    pub fn on_ctrl_c(runtime: &tokio::runtime::Runtime) -> Self {
        let interrupt = Self::default();
        let trigger = interrupt.clone();
        runtime.spawn(async move {
            while tokio::signal::ctrl_c().await.is_ok() {
                if trigger.0.send_replace(true) {
                    std::process::exit(EXIT_CODE.into());
                }
            }
        });
        interrupt
    }

    pub(crate) fn has_come(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn comes(&self) {
        _ = self.0.subscribe().wait_for(|&come| come).await;
    }
}

pub(crate) fn conclude(report: &mut Report, unfinished: usize, what: &str) {
    if unfinished > 0 {
        report.conclusion(Tone::Doubtful, format!("Interrupted: {unfinished} more {what} were planned."));
    }
}
