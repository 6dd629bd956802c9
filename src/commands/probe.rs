//! `rekindle probe`: a verdict on one property.

use std::process::ExitCode;

use anyhow::Result;
use rekindle_kvcache::Policies;
use rekindle_lab::probe::{Determinism, Revisit, Stream};

use super::target::Targeted;

const EXIT_CODES: &str = "Exit codes: 0 holds, 1 violated, 2 could not run, 3 inconclusive.";

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct Args {
    #[command(subcommand)]
    probe: Probe,
}

#[derive(clap::Subcommand)]
enum Probe {
    /// Does a document that was evicted and restored get the answer that it got at first?
    #[command(after_help = EXIT_CODES)]
    Revisit(Targeted<Revisit>),
    /// Does one prompt get the same bits whatever the batch, the cache and the engine's settings?
    #[command(after_help = EXIT_CODES)]
    Determinism(Targeted<Determinism>),
    /// How does a tool call arrive, chunk by chunk, and does a marker that is one token come in one piece?
    #[command(after_help = EXIT_CODES)]
    Stream(Targeted<Stream>),
}

pub fn run(args: Args, policies: &Policies) -> Result<ExitCode> {
    match args.probe {
        Probe::Revisit(args) => args.run(policies, 1, Revisit::run),
        Probe::Determinism(args) => args.run(policies, 1, Determinism::run),
        Probe::Stream(args) => args.run(policies, 1, Stream::run),
    }
}
