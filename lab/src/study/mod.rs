//! Policies compared over matched seeds, on the live engine or in virtual time.
//!
//! A seed fixes a workload, and every policy plays that same workload from an empty cache. Seeds run one after
//! another, so a machine that drifts affects all policies alike, and an interrupted study has whole seeds to compare.

mod cost;
mod device;
mod file;
mod live;
mod report;
mod results;
mod run;
mod settings;
mod simulator;
mod statistics;
#[cfg(test)]
mod tests;
mod virtual_time;
mod workers;

pub use file::Overrides;
use rekindle_kvcache::Policies;
pub use results::{Metric, Results, Summarize};
pub use settings::{Mode, Study};

use self::live::Live;
use self::results::{Row, SeedRun};
use self::run::Run;
use self::virtual_time::VirtualTime;
use crate::input::Whole;
use crate::target::Launcher;
use crate::workload::{Nonce, Workload};
use crate::{Interrupt, LabError, Progress};

/// Of study files and of their results.
const FORMAT_VERSION: u32 = 1;

/// What plays a study's runs.
trait Stage {
    /// What the runs were made on.
    fn device(&self) -> String;

    fn block_bytes(&self) -> usize;

    /// Plays a workload under the study's policies in turn, and then under the oracle's plans if it can. It hands over
    /// each run that ends before an interrupt.
    async fn play(&self, workload: &Workload, nonce: &Nonce, ended: &mut dyn FnMut(&str, Run)) -> Result<(), LabError>;
}

impl Study {
    /// Runs every policy on every seed, or as many as end before `interrupt`.
    pub async fn run(
        &self,
        policies: &Policies,
        launcher: Launcher,
        interrupt: &Interrupt,
    ) -> Result<Results, LabError> {
        match self.mode {
            Mode::Virtual => self.run_on(&VirtualTime::new(self, policies, interrupt)?).await,
            Mode::Live => {
                let live = Live::start(self, policies, launcher, interrupt).await?;
                let results = self.run_on(&live).await;
                live.stop().await;
                results
            }
        }
    }

    async fn run_on(&self, stage: &impl Stage) -> Result<Results, LabError> {
        let per_seed = self.policies.len() + self.oracle_plans().count();
        let progress = Progress::new("runs", self.seeds.len() * per_seed);
        let (mut seed_runs, mut samples, mut unfinished) = (Vec::new(), Vec::new(), None);
        for &seed in &self.seeds {
            progress.doing(format!("seed {seed}"));
            let mut rows = Vec::new();
            let mut ended = |label: &str, run: Run| {
                rows.push(Row::new(label, &run, stage.block_bytes()));
                if samples.len() < self.policies.len() {
                    samples.push(run);
                }
                progress.advance();
            };
            stage.play(&self.workload(seed)?, &Nonce::from("study").part(seed), &mut ended).await?;
            if rows.len() < per_seed {
                unfinished = Some(SeedRun { seed: Some(Whole(seed)), rows, oracle: None });
                break;
            }
            seed_runs.push(SeedRun::judged(seed, rows, self.policies.len()));
        }
        Ok(Results::of_study(self, stage.device(), seed_runs, unfinished, samples))
    }
}
