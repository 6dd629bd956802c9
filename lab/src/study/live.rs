//! A study on the whole server. The model is loaded once, and each run gets a new cache with new policies.

use rekindle_engine::{Engine, EngineConfig};
use rekindle_kvcache::Policies;

use super::run::{Run, Served};
use super::{Stage, Study};
use crate::client::Detail;
use crate::driver::{Driver, Played};
use crate::error::require;
use crate::target::{Launcher, Own, Pools, Session, Target};
use crate::workload::{Nonce, Workload};
use crate::{Interrupt, LabError};

pub(super) struct Live<'a> {
    study: &'a Study,
    interrupt: &'a Interrupt,
    config: EngineConfig,
    target: Target,
    session: Session,
}

impl<'a> Live<'a> {
    pub async fn start(
        study: &'a Study,
        policies: &Policies,
        launcher: Launcher,
        interrupt: &'a Interrupt,
    ) -> Result<Self, LabError> {
        let mut config = study.engine.config()?;
        config.policies = policies.clone();
        // A download runs on a runtime of its own.
        let opened = tokio::task::spawn_blocking({
            let config = config.clone();
            move || Own::open(config, launcher)
        });
        let target = Target::own(opened.await.map_err(LabError::own)??, Nonce::from("study"), 0);
        let session = target.start(study.longest_context()?, Pools::default()).await?;
        session.client().complete(&target.warm_up().await?).await?;
        Ok(Self { study, interrupt, config, target, session })
    }

    pub async fn stop(self) {
        self.session.stop().await;
    }

    fn engine(&self) -> &Engine {
        self.session.engine().expect("a study starts its own engine")
    }

    fn run_of(&self, played: Played) -> Result<Run, LabError> {
        let served = played.answered().map(|(record, answer)| Served {
            sent: record.sent,
            ttft: answer.ttft,
            ended: record.ended,
            prompt_tokens: record.prompt_tokens,
            device_tokens: answer.cached.device.unwrap_or(0),
            host_tokens: answer.cached.host.unwrap_or(0),
        });
        let served: Vec<_> = served.collect();
        if let Some(error) = played.records.iter().find_map(|record| record.answer.as_ref().err()) {
            if served.is_empty() {
                return Err(LabError::AllFailed(error.clone()));
            }
            tracing::error!("a request failed: {error}");
        }
        let (failed, outputs_digest) = (played.records.len() - served.len(), Some(played.outputs_digest()));
        Ok(Run { served, failed, occupancy: played.occupancy, stats: self.engine().stats(), outputs_digest })
    }
}

impl Stage for Live<'_> {
    fn device(&self) -> String {
        self.engine().info().device.clone()
    }

    fn block_bytes(&self) -> usize {
        self.engine().info().kv_layout.block_bytes()
    }

    async fn play(&self, workload: &Workload, nonce: &Nonce, ended: &mut dyn FnMut(&str, Run)) -> Result<(), LabError> {
        let lexicon = &self.target.lexicon(nonce).await?;
        let driver = Driver { clients: &self.session.clients, workload, lexicon, detail: Detail::Digests };
        for policy in &self.study.policies {
            let mut config = self.config.clone();
            config.eviction_policy.clone_from(&policy.eviction);
            config.host_eviction_policy.clone_from(&policy.host_eviction);
            config.prefetch_policy.clone_from(&policy.prefetch);
            let replaced = self.engine().replace_policies(&config).await.map_err(LabError::own)?;
            require(replaced, "the engine has a request open that is not the study's")?;
            let played = driver.play(self.interrupt.comes()).await;
            if played.records.len() < workload.turns() {
                break;
            }
            ended(&policy.label, self.run_of(played)?);
        }
        Ok(())
    }
}
