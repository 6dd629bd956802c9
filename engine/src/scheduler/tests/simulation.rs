//! Random arrivals, aborts, resets and late copies. After every step the cache is audited (blocks are conserved, and
//! none in use or in transit is reused), and the fake device checks every position that is read.
//!
//! `REKINDLE_SIMULATION_SEEDS=A..B` runs other seeds. A failure prints its seed.

use std::panic;
use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rekindle_kvcache::{BlockKey, Fetcher, Policies, PrefetchPolicy, Visit};

use super::Rig;
use super::device::next_token;
use crate::executor::SequenceId;
use crate::scheduler::{CacheConfig, Progress, SchedulerConfig, SchedulerStats, Sequence};

const STEPS: usize = 300;

struct Submitted {
    prompt: Vec<u32>,
    /// The prompt and its solitary answer.
    expected: Vec<u32>,
    scores_prompt: bool,
    aborted: bool,
}

/// Asks for every prompt that it has seen whenever a request comes or goes, and for chains that are none.
#[derive(Default)]
struct Reckless(Vec<Vec<BlockKey>>);

impl PrefetchPolicy for Reckless {
    fn on_arrival(&mut self, request: &Visit<'_>, cache: &mut Fetcher<'_>) {
        let keys = request.keys.iter().copied();
        self.0.extend([
            keys.clone().collect(),
            keys.clone().skip(1).collect(),
            keys.flat_map(|key| [key; 2]).collect(),
        ]);
        self.on_finish(request, cache);
    }

    fn on_finish(&mut self, _: &Visit<'_>, cache: &mut Fetcher<'_>) {
        self.0.iter().for_each(|keys| cache.fetch(keys));
    }
}

/// A request that often continues a part of an earlier one, and at times fills the pool.
fn draw_request(rng: &mut ChaCha8Rng, earlier: &[Submitted], pool_tokens: usize) -> Submitted {
    let longest = if rng.random_bool(0.2) { pool_tokens } else { pool_tokens.div_ceil(3) };
    let prompt_len = rng.random_range(1..=longest);
    let mut prompt = earlier.choose(rng).filter(|_| rng.random_bool(0.8)).map_or(Vec::new(), |e| e.expected.clone());
    prompt.resize_with(prompt_len, || rng.random_range(0..4));
    let mut expected = prompt.clone();
    for _ in 0..rng.random_range(1..=20.min(pool_tokens + 1 - prompt_len)) {
        expected.push(next_token(&expected));
    }
    Submitted { prompt, expected, scores_prompt: rng.random_bool(0.1), aborted: false }
}

fn draw_rig(rng: &mut ChaCha8Rng) -> (Rig, usize) {
    let config = SchedulerConfig {
        block_size: rng.random_range(1..=4),
        max_seqs: rng.random_range(1..=8),
        token_budget: *[1, 3, 8, 64].choose(rng).unwrap(),
        prefix_caching: rng.random_bool(0.95),
    };
    let mut policies = Policies::default();
    policies.register_prefetch("reckless", Reckless::default);
    let names: Vec<_> = policies.eviction_names().collect();
    let device = (*names.choose(rng).unwrap(), rng.random_range(1..=24));
    let host = (*names.choose(rng).unwrap(), *[0, 1, 6, 20, 200].choose(rng).unwrap());
    let prefetchers: Vec<_> = policies.prefetch_names().collect();
    let cache = CacheConfig { device, host, prefetch: prefetchers.choose(rng).unwrap(), policies: &policies };
    (Rig::new(config, cache, rng.random()), device.1 * config.block_size)
}

fn simulate(seed: u64) -> SchedulerStats {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let (mut rig, pool_tokens) = draw_rig(rng);
    let mut requests: Vec<Submitted> = Vec::new();
    for _ in 0..STEPS {
        while rng.random_bool(0.15) {
            let request = draw_request(rng, &requests, pool_tokens);
            let id = SequenceId(requests.len() as u64);
            let sequence = Sequence::new(id, request.prompt.clone(), None, request.expected.len());
            let sequence = sequence.in_workflow(*[None, Some("a"), Some("b")].choose(rng).unwrap());
            let sequence = if request.scores_prompt { sequence.scoring_prompt() } else { sequence };
            rig.scheduler.add(sequence, Duration::ZERO).unwrap();
            requests.push(request);
        }
        if rng.random_bool(0.05) {
            let running = rig.scheduler.running.iter().map(|running| &running.sequence);
            let open: Vec<_> = running.chain(rig.scheduler.waiting.front()).map(|sequence| sequence.id).collect();
            if let Some(&id) = open.choose(rng) {
                rig.scheduler.abort(id, Duration::ZERO);
                requests[id.0 as usize].aborted = true;
            }
        }
        if rng.random_bool(0.01) {
            let Ok(_) = rig.scheduler.reset_cache(&mut rig.device, rng.random());
        }
        if rig.step() == Progress::Idle {
            assert_eq!(rig.scheduler.stats().waiting + rig.scheduler.stats().running, 0, "idle with work to do");
        }
    }
    rig.run_to_idle();

    for (id, request) in (0..).zip(&requests).filter(|(_, request)| !request.aborted) {
        let record = rig.device.record(id);
        assert_eq!(record.output, request.expected[request.prompt.len()..], "request {id}");
        let seen = |position| record.chunks.iter().any(|chunk| chunk.contains(&position));
        assert!(!request.scores_prompt || (0..request.prompt.len()).all(seen), "request {id} skipped a position");
    }
    rig.scheduler.stats()
}

#[test]
fn every_request_ends_with_its_solitary_answer_and_no_block_is_lost() {
    let seeds = std::env::var("REKINDLE_SIMULATION_SEEDS").unwrap_or("0..200".into());
    let (first, last) = seeds.split_once("..").expect("seeds are given as A..B");
    let runs: Vec<_> = (first.parse().unwrap()..last.parse().unwrap())
        .map(|seed| panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("seed {seed} fails")))
        .collect();

    let occurred = |count: fn(&SchedulerStats) -> u64| runs.iter().any(|stats| count(stats) > 0);
    assert!(occurred(|stats| stats.preemptions));
    assert!(occurred(|stats| stats.cache.device.hits));
    assert!(occurred(|stats| stats.cache.restored));
    assert!(occurred(|stats| stats.cache.host.evictions));
    assert!(occurred(|stats| stats.cache.dropped));
    assert!(occurred(|stats| stats.cache.prefetches_used));
}
