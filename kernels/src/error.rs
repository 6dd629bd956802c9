//! What can go wrong in this crate.

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a back end, a pool or an op failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or a model's shape that this back end cannot run.
    #[error("{0}")]
    Unsupported(String),
    /// The caller broke an op's contract, which is a bug.
    #[error("invalid kernel arguments: {0}")]
    Invalid(String),
    /// The operating system refused a mapping.
    #[error("cannot reserve {bytes} bytes for {what}: {source}; free some memory or ask for less")]
    Memory { what: &'static str, bytes: u128, source: std::io::Error },
    /// The operating system refused a thread.
    #[error("cannot start a thread: {0}; try a lower --threads")]
    Thread(#[source] std::io::Error),
    /// The thread that copies blocks between the tiers is gone.
    #[error("the thread that copies KV blocks has stopped")]
    CopierStopped,
    /// The GPU has too little memory. Sizes are in GiB.
    #[error(
        "too little GPU memory for {what}: {needed:.2} GiB more is needed, and {free:.2} of {total:.2} GiB is free; \
         stop other programs on the GPU, or use a smaller model, --quantization int8 or a smaller device tier"
    )]
    OutOfVram { what: &'static str, needed: f64, free: f64, total: f64 },
    /// The driver refused to pin host memory.
    #[error(
        "cannot pin {needed:.2} GiB of host memory for {what}: {cause}; lower --kv-offloading-size, or set it to 0"
    )]
    CannotPin { what: &'static str, needed: f64, cause: String },
    /// The CUDA driver failed. After a fault in a kernel, every later call does too.
    #[error("CUDA error: {0}")]
    Cuda(String),
    /// Candle failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

/// Returns [`Error::Invalid`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
