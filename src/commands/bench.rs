//! `rekindle bench`: load, and its figures.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use rekindle_kvcache::Policies;
use rekindle_lab::bench::{self, AgentsBench, MultiRoundBench, Speed, TraceBench};

use super::target::Targeted;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    bench: Bench,
}

#[derive(clap::Subcommand)]
enum Bench {
    /// Prefill, decode and restore rates, one at a time, against what the device allows
    Speed(Targeted<Speed>),
    /// Users who share a system prompt, and each ask rounds of questions about a long history
    MultiRound {
        /// Run nothing, and check this CSV of a finished run for contamination
        #[arg(long, value_name = "FILE", conflicts_with_all = ["url", "MODEL", "csv"])]
        audit: Option<PathBuf>,
        #[command(flatten)]
        args: Targeted<MultiRoundBench>,
    },
    /// Workflows that step among roles with long fixed prefixes
    Agents(Targeted<AgentsBench>),
    /// A recorded trace, with tokens made from its block ids
    Trace(Targeted<TraceBench>),
}

pub fn run(args: Args, policies: &Policies) -> Result<ExitCode> {
    match args.bench {
        Bench::Speed(args) => args.run(policies, 1, Speed::run),
        Bench::MultiRound { audit: Some(file), args } => args.output.present(|| Ok(bench::audit(&file)?)),
        Bench::MultiRound { audit: None, args } => args.run(policies, usize::MAX, MultiRoundBench::run),
        Bench::Agents(args) => args.run(policies, usize::MAX, AgentsBench::run),
        Bench::Trace(args) => args.run(policies, usize::MAX, TraceBench::run),
    }
}
