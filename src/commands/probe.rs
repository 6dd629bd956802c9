//! `rekindle probe`: a verdict on one property.

use std::process::ExitCode;

use anyhow::Result;
use rekindle_kvcache::Policies;
use rekindle_lab::probe::{Determinism, Interference, Revisit, Stream};

use super::target::Targeted;

const REVISIT: &str = "  rekindle probe revisit dummy:tiny
  rekindle probe revisit dummy:tiny --inject-fault corrupt-restore
  rekindle probe revisit --url http://127.0.0.1:8000/v1 --force-evict --json";
const DETERMINISM: &str = "  rekindle probe determinism dummy:tiny
  rekindle probe determinism --url http://127.0.0.1:8000/v1";
const STREAM: &str = "  rekindle probe stream HuggingFaceTB/SmolLM2-135M-Instruct
  rekindle probe stream --url http://127.0.0.1:8000/v1 --family llama --tokens 64";
const INTERFERENCE: &str = "  rekindle probe interference dummy:tiny --html interference.html
  rekindle probe interference dummy:tiny --no-control --prefill 512,4096 --max-num-batched-tokens 128
  rekindle probe interference --url http://127.0.0.1:8000/v1 --url http://127.0.0.1:8001/v1";

fn help(examples: &[&str]) -> String {
    format!("Examples:\n{}\n\nExit codes: 0 holds, 1 violated, 2 could not run, 3 inconclusive.", examples.join("\n"))
}

#[derive(clap::Args)]
#[command(after_help = help(&[REVISIT, DETERMINISM, STREAM, INTERFERENCE]))]
pub struct Args {
    #[command(subcommand)]
    probe: Probe,
}

#[derive(clap::Subcommand)]
enum Probe {
    /// Does a document that was evicted and restored get the answer that it got at first?
    #[command(after_help = help(&[REVISIT]))]
    Revisit(Targeted<Revisit>),
    /// Does one prompt get the same bits whatever the batch, the cache and the engine's settings?
    #[command(after_help = help(&[DETERMINISM]))]
    Determinism(Targeted<Determinism>),
    /// How does a tool call arrive, chunk by chunk, and does a marker that is one token come in one piece?
    #[command(after_help = help(&[STREAM]))]
    Stream(Targeted<Stream>),
    /// How much does a long prompt slow the requests that decode beside it, and does it leave their answers alone?
    #[command(after_help = help(&[INTERFERENCE]))]
    Interference(Targeted<Interference>),
}

pub fn run(args: Args, policies: &Policies) -> Result<ExitCode> {
    match args.probe {
        Probe::Revisit(args) => args.run(policies, 1, Revisit::run),
        Probe::Determinism(args) => args.run(policies, 1, Determinism::run),
        Probe::Stream(args) => args.run(policies, 1, Stream::run),
        Probe::Interference(args) => args.run(policies, 2, Interference::run),
    }
}
