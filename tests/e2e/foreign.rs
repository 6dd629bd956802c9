//! The probes and the load driver against stand-ins for other servers, which tell less, drift or fail.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::probes::{column, conditions, findings, refused, verdict};

const REVISIT: &str = "probe revisit --words 50 --tokens 3";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Gives logprobs as llama.cpp does, and they move by one bit after a cache hit.
    Drifting,
    /// Gives logprobs as vLLM does, and shows its restores only in its metrics.
    Offloading,
    /// Gives text and nothing else, and refuses to give logprobs.
    Plain,
    /// Breaks off its answer to a prompt that it has seen.
    Crashing,
    /// Answers with no text.
    Mute,
    /// Refuses prompts of over 100 tokens.
    Picky,
}

struct Mock {
    kind: Kind,
    seen: HashSet<String>,
    restored_tokens: usize,
}

type Shared = State<Arc<Mutex<Mock>>>;

/// Serves until the runtime is dropped, and gives the flag that names the server.
pub fn serve(kind: Kind) -> (Runtime, String) {
    let metrics = |State(mock): Shared| async move {
        let mock = mock.lock().unwrap();
        let line = format!("vllm:external_prefix_cache_hits_total{{engine=\"0\"}} {}.0\n", mock.restored_tokens);
        if mock.kind == Kind::Offloading { line } else { String::new() }
    };
    let router = Router::new()
        .route("/v1/models", get(async || Json(json!({ "data": [{ "id": "mock" }] }))))
        .route("/v1/completions", post(complete))
        .route("/metrics", get(metrics))
        .with_state(Arc::new(Mutex::new(Mock { kind, seen: HashSet::new(), restored_tokens: 0 })));
    let runtime = Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let flag = format!("--url http://{}/v1", listener.local_addr().unwrap());
    runtime.spawn(axum::serve(listener, router).into_future());
    (runtime, flag)
}

async fn complete(State(mock): Shared, Json(request): Json<Value>) -> (StatusCode, String) {
    let mut mock = mock.lock().unwrap();
    let long = request["prompt"].as_array().is_some_and(|ids| ids.len() > 100);
    if (mock.kind == Kind::Plain && request["logprobs"].is_number()) || (mock.kind == Kind::Picky && long) {
        return (StatusCode::BAD_REQUEST, json!({ "error": { "message": "=not here" } }).to_string());
    }
    let hit = !mock.seen.insert(request["prompt"].to_string()) && request["cache_prompt"] != false;
    let cached_tokens = if hit { 40 } else { 0 };
    mock.restored_tokens += cached_tokens;
    let logprobs = match mock.kind {
        Kind::Drifting => json!({ "content": [{ "id": 7, "logprob": if hit { (-0.5f32).next_up() } else { -0.5 } }] }),
        Kind::Offloading => json!({ "tokens": ["token_id:7"], "token_logprobs": [-0.5], "top_logprobs": [null] }),
        _ => Value::Null,
    };
    let text = if mock.kind == Kind::Mute { "" } else { "a" };
    let mut chunks = vec![
        json!({ "choices": [{ "text": text, "logprobs": logprobs }] });
        request["max_tokens"].as_u64().unwrap() as usize
    ];
    if !(mock.kind == Kind::Crashing && hit) {
        let usage =
            (mock.kind != Kind::Plain).then(|| json!({ "prompt_tokens_details": { "cached_tokens": cached_tokens } }));
        chunks.push(json!({ "choices": [{ "text": "", "finish_reason": "length" }], "usage": usage }));
    }
    (StatusCode::OK, chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect())
}

#[test]
fn one_bit_of_one_logprob_is_a_violation_though_the_text_agrees() {
    let (_server, url) = serve(Kind::Drifting);
    let found = verdict(&format!("{REVISIT} {url}"), "violated", "2.98e-8 apart");
    assert_eq!(found["evidence"], "logprobs");
    let found = verdict(&format!("probe determinism --words 50 {url}"), "violated", "device hit");
    assert!(conditions(&found, "skipped").contains(&"host restore"));
}

#[test]
fn a_restore_is_read_from_the_metrics_of_a_server_that_names_no_tiers() {
    let (_server, url) = serve(Kind::Offloading);
    let found = verdict(&format!("{REVISIT} {url}"), "holds", "Restored");
    assert_eq!(column(&found["requests"], "host_cached_tokens"), json!([0, 0, 0, 0, 0, 40, 40]));
}

#[test]
fn a_server_that_gives_only_text_proves_nothing() {
    let (_server, url) = serve(Kind::Plain);
    let found = verdict(&format!("{REVISIT} {url} --force-evict"), "inconclusive", "does not report cached tokens");
    assert_eq!(found["evidence"], "text");
}

#[test]
fn empty_answers_do_not_count_as_equal() {
    let (_server, url) = serve(Kind::Mute);
    refused(&format!("{REVISIT} {url}"), "nothing can be compared");
    refused(&format!("probe determinism --words 50 {url}"), "nothing can be compared");
}

#[test]
fn a_server_that_breaks_off_or_is_gone_is_an_error_and_not_a_violation() {
    let (server, url) = serve(Kind::Crashing);
    refused(&format!("{REVISIT} {url}"), "ended before the answer did");
    drop(server);
    for command in [REVISIT, "probe determinism", "bench speed", "bench multi-round"] {
        refused(&format!("{command} {url}"), "is the server running?");
    }
}

#[test]
fn failed_requests_are_counted_and_their_messages_stay_text() {
    let (_server, url) = serve(Kind::Picky);
    let csv = tempfile::NamedTempFile::new().unwrap();
    let command = format!("bench multi-round {url} --users 2 --rounds 3 --qps 100 --system-words 0 --answer-tokens 10");
    let found = findings(&format!("{command} --history-words 50 --csv {}", csv.path().display()), 1);
    assert_eq!((&found["requests"], &found["failed"]), (&json!(6), &json!(2)), "the two second rounds are too long");
    assert_eq!(std::fs::read_to_string(csv).unwrap().matches(",failed: http").count(), 2);
    refused(&format!("{command} --history-words 500"), "every request failed");
}
