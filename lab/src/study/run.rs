//! What came of one policy on one seed, in either mode.

use std::time::Duration;

use rekindle_engine::scheduler::SchedulerStats;
use serde_json::{Map, Value, json};

use crate::driver::Occupancy;
use crate::quantile;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Served {
    pub sent: Duration,
    pub ttft: Duration,
    pub ended: Duration,
    pub prompt_tokens: usize,
    pub device_tokens: usize,
    pub host_tokens: usize,
}

#[derive(Debug)]
pub(super) struct Run {
    /// The requests that succeeded, of which there is at least one.
    pub served: Vec<Served>,
    pub failed: usize,
    pub occupancy: Vec<Occupancy>,
    pub stats: SchedulerStats,
    /// Virtual time makes no logits, and so has none.
    pub outputs_digest: Option<String>,
}

impl Run {
    pub fn p95_ttft_ms(&self) -> f64 {
        self.quantile_ms(0.95, |request| request.ttft)
    }

    /// The rest of its row. Where the published study has a name for a figure, it is that one.
    pub fn figures(&self, block_bytes: usize) -> Map<String, Value> {
        let sum = |tokens: fn(&Served) -> usize| self.served.iter().map(tokens).sum::<usize>();
        let (prompt, device, host) = (sum(|r| r.prompt_tokens), sum(|r| r.device_tokens), sum(|r| r.host_tokens));
        let (cache, served) = (self.stats.cache, self.served.len());
        let gb = |blocks: f64| blocks * block_bytes as f64 / 1e9;
        let figures = [
            ("p50_ttft_ms", json!(self.quantile_ms(0.5, |request| request.ttft))),
            ("p95_latency_ms", json!(self.quantile_ms(0.95, |request| request.ended - request.sent))),
            ("requests", json!(served + self.failed)),
            ("completion_rate", json!(served as f64 / (served + self.failed) as f64)),
            ("prompt_tokens", json!(prompt)),
            ("device_hit_tokens", json!(device)),
            ("host_hit_tokens", json!(host)),
            ("prefix_hit_rate", json!((device + host) as f64 / prompt as f64)),
            ("device_hit_rate", json!(device as f64 / prompt as f64)),
            ("device_evictions", json!(cache.device.evictions)),
            ("host_evictions", json!(cache.host.evictions)),
            ("preemptions", json!(self.stats.preemptions)),
            ("stored_bytes", json!(cache.stored * block_bytes as u64)),
            ("restored_bytes", json!(cache.restored * block_bytes as u64)),
            ("prefetch_utilization", json!(cache.prefetches_used as f64 / cache.prefetched.max(1) as f64)),
            ("unused_prefetch_gb", json!(gb((cache.prefetched - cache.prefetches_used) as f64))),
            ("mean_hbm_gb", json!(gb(self.mean_device_share() * cache.device.capacity as f64))),
        ];
        let digest = self.outputs_digest.as_ref().map(|digest| ("outputs_digest", json!(digest)));
        figures.into_iter().chain(digest).map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn quantile_ms(&self, q: f64, time: fn(&Served) -> Duration) -> f64 {
        quantile(self.served.iter().map(|request| time(request).as_secs_f64() * 1e3), q).unwrap_or(0.0)
    }

    /// Over time. Each sample holds until the next.
    fn mean_device_share(&self) -> f64 {
        let area: f64 = self.occupancy.windows(2).map(|pair| pair[0].device * (pair[1].time_s - pair[0].time_s)).sum();
        self.occupancy.last().filter(|last| last.time_s > 0.0).map_or(0.0, |last| area / last.time_s)
    }
}
