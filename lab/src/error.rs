//! Why a probe or a benchmark could not run.

/// Why a probe or a benchmark could not run. A property that was violated is a result, not an error.
#[derive(Debug, thiserror::Error)]
pub enum LabError {
    /// The settings contradict each other, the model or the machine. The message says what to change.
    #[error("{0}")]
    Settings(String),
    /// A plot could not be drawn.
    #[error("cannot draw the plot {title:?}: {reason}")]
    Plot { title: String, reason: String },
}

/// Refuses settings unless `holds`.
pub(crate) fn require(holds: bool, message: impl Into<String>) -> Result<(), LabError> {
    if holds { Ok(()) } else { Err(LabError::Settings(message.into())) }
}
