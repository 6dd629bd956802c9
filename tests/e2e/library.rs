//! The public Rust API, used as a program outside this repository would. A release may add to it and never break it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rekindle::policy::{Fetcher, Policies, PrefetchPolicy, Visit};
use rekindle::{Engine, Event, Finish, Request, Token};
use serde_json::json;

use crate::harness::Server;

const FLAGS: [&str; 5] = ["dummy:tiny", "--block-size", "16", "--seed", "7"];
const PROMPT: &str = "Forty bytes of text make two whole blocks";

/// The cached tokens of the prompt, and the answer.
fn generate(engine: &Engine) -> (usize, Vec<Token>) {
    let mut request = Request::new(engine.encode(PROMPT).unwrap());
    (request.stop.max_tokens, request.stop.ignore_eos, request.report.logits_digests) = (Some(5), true, true);
    let mut events = engine.submit(request).unwrap().map(Result::unwrap);
    let Some(Event::Prompt(prompt)) = events.next() else { panic!("the prompt's report does not come first") };
    let tokens = events.map(|event| match event {
        Event::Token(token) => token,
        other => panic!("{other:?} among the tokens"),
    });
    (prompt.cached.total(), tokens.collect())
}

#[test]
fn an_engine_in_process_has_the_logits_of_a_server_with_the_same_flags() {
    let engine = Engine::start(FLAGS).unwrap();
    let ((cold, first), (cached, second)) = (generate(&engine), generate(&engine));
    assert_eq!((cold, cached), (0, 32));
    assert_eq!(first, second);
    assert_eq!(first[4].finish, Some(Finish::Length));

    let body =
        json!({"prompt": PROMPT, "max_tokens": 5, "temperature": 0, "ignore_eos": true, "return_logits_digests": true});
    let reply = Server::start(FLAGS[0], &FLAGS[1..]).call("/v1/completions", &body);
    let digests: Vec<_> = first.iter().map(|token| token.logits_digest.unwrap().to_string()).collect();
    assert_eq!(reply["choices"][0]["logits_digests"], json!(digests));
}

#[test]
fn an_engine_in_process_runs_a_registered_policy() {
    struct Counting(Arc<AtomicUsize>);
    impl PrefetchPolicy for Counting {
        fn on_arrival(&mut self, request: &Visit<'_>, _: &mut Fetcher<'_>) {
            self.0.fetch_add(request.keys.len(), Ordering::Relaxed);
        }
    }
    let (mut policies, keys) = (Policies::default(), Arc::<AtomicUsize>::default());
    let counter = keys.clone();
    policies.register_prefetch("counting", move || Counting(counter.clone()));
    generate(&Engine::start_with(FLAGS.into_iter().chain(["--prefetch-policy", "counting"]), &policies).unwrap());
    assert_eq!(keys.load(Ordering::Relaxed), 2);
}

#[test]
fn bad_flags_and_requests_are_errors_that_name_the_cause() {
    for (flags, cause) in [
        (["dummy:tiny", "--blocksize=16"], "--blocksize"),
        (["dummy:tiny", "--block-size=7"], "--block-size"),
        (["dummy:tiny", "--eviction-policy=newest"], "newest"),
        (["dummy:huge", "--threads=1"], "huge"),
    ] {
        let error = Engine::start(flags).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let error = Engine::start(FLAGS).unwrap().submit(Request::new(vec![u32::MAX])).err().unwrap().to_string();
    assert!(error.contains(&u32::MAX.to_string()), "{error}");
}
