//! `rekindle study`: policies compared over matched seeds.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use rekindle_kvcache::Policies;
use rekindle_lab::Interrupt;
use rekindle_lab::study::{Overrides, Results, Study, Summarize};

use super::output::{OutputArgs, check_writable, write, write_page};
use super::target::launch;

const HELP: &str = "\
Examples:
  rekindle study studies/prefetch.toml --out results
  rekindle study studies/routing.toml --seeds 6 --html routing.html
  rekindle study --summarize results/study.json --baseline decayed

Exit codes: 0 done, 1 the policies' outputs differed or requests failed, 2 could not run, 130 interrupted.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// The study to run; the source's studies/ folder has some to start from
    #[arg(value_name = "FILE.toml", required_unless_present = "summarize", conflicts_with_all = ["summarize", "Summarize"])]
    file: Option<PathBuf>,
    /// Write study.json and report.html to this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// Run nothing, and recompute the statistics from the rows of this study.json
    #[arg(long, value_name = "FILE.json", conflicts_with = "Overrides")]
    summarize: Option<PathBuf>,
    #[command(flatten)]
    summary: Summarize,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: Args, policies: &Policies) -> Result<ExitCode> {
    args.output.present(|| {
        let study = args.file.as_deref().map(|file| Study::read(file, &args.overrides, policies)).transpose()?;
        let files = args.out.as_deref().map(prepare).transpose()?;
        let results = match (study, &args.summarize) {
            (Some(study), _) => {
                let runtime = tokio::runtime::Runtime::new()?;
                runtime.block_on(study.run(policies, launch, &Interrupt::on_ctrl_c(&runtime)))?
            }
            (None, rows) => args.summary.run(rows.as_deref().context("name a study file, or --summarize")?)?,
        };
        files.iter().try_for_each(|files| save(&results, files))?;
        Ok(results)
    })
}

/// A folder that cannot be written should not cost a whole study.
fn prepare(folder: &Path) -> Result<[PathBuf; 2]> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    let files = ["study.json", "report.html"].map(|name| folder.join(name));
    files.iter().try_for_each(|path| check_writable(path))?;
    Ok(files)
}

fn save(results: &Results, [json, page]: &[PathBuf; 2]) -> Result<()> {
    write(json, serde_json::to_string_pretty(results)? + "\n")?;
    write_page(page, results)?;
    tracing::info!("wrote {} and {}", json.display(), page.display());
    Ok(())
}
