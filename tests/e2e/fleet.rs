//! Several workers: routing among them, interference between them, and what a router in front of them sends.

use serde_json::{Value, json};

use crate::benches::{MULTI_ROUND, number};
use crate::foreign::{Kind, serve};
use crate::harness::{Server, run};
use crate::probes::{column, findings, refused, verdict};

const INTERFERENCE: &str = "probe interference --prefill 600,200 --tokens 4";

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[test]
fn every_rule_gives_the_answers_of_one_server_and_sticky_gives_its_later_hits() {
    let servers = [Server::tiny(&[]), Server::tiny(&[])];
    let bench = format!("{MULTI_ROUND} --nonce n --url {} --url {}", servers[0].url, servers[1].url);
    let alone = findings(&format!("{MULTI_ROUND} dummy:tiny --nonce n"), 0);
    for rule in ["round-robin", "least-load", "sticky", "lmetric", "unified"] {
        for server in &servers {
            assert_eq!(server.call("/reset_prefix_cache?reset_external=true", &json!({}))["success"], true);
        }
        let found = findings(&format!("{bench} --routing {rule}"), 0);
        assert_eq!((&found["routing"], &found["outputs_digest"]), (&json!(rule), &alone["outputs_digest"]));
        let workers = list(&found["workers"]);
        assert_eq!(workers.iter().map(|worker| number(&worker["requests"])).sum::<f64>(), 15.0);
        let slowest = workers.iter().filter_map(|worker| worker["p90_ttft_ms"].as_f64()).reduce(f64::max);
        assert_eq!((found["max_p90_ttft_ms"].as_f64(), &found["hotspot_index"]), (slowest, &json!(1.0)));

        let later_hits = |found: &Value| -> Vec<_> {
            let rows = list(&found["rows"]).iter().filter(|row| row["question_id"] != 1);
            rows.map(|row| row["cached_tokens"].clone()).collect()
        };
        match rule {
            "round-robin" => assert_eq!(column(&found["workers"], "requests"), json!([8, 7])),
            "sticky" => assert_eq!(later_hits(&found), later_hits(&alone)),
            _ => {}
        }
    }
}

#[test]
fn a_worker_that_is_gone_is_named_and_one_that_fails_has_its_failures_counted() {
    let (sound, (mock, picky)) = (Server::tiny(&[]), serve(Kind::Picky));
    let bench = format!("{MULTI_ROUND} --url {} {picky}", sound.url);
    let found = findings(&bench, 1);
    assert_eq!((&found["requests"], &found["failed"]), (&json!(15), &json!(7)));
    assert_eq!(column(&found["workers"], "failed"), json!([0, 7]));
    let text = run(&bench.split_whitespace().collect::<Vec<_>>()).stdout;
    assert!(text.contains("7 of 15 requests failed") && text.contains("Only 1 of 2 workers answered"), "{text}");

    let probe = format!("{INTERFERENCE} --url {} {picky}", sound.url);
    let found = verdict(&probe, "inconclusive", "2 requests failed");
    assert_eq!(column(&found["injections"], "failed"), json!([0, 1, 0, 1]));
    drop(mock);
    for command in [bench, probe] {
        refused(&command, &format!("no answer from {}", picky.trim_start_matches("--url ")));
    }
}

#[test]
fn interference_is_measured_on_the_same_worker_and_on_another() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("page.html");
    let found = verdict(&format!("{INTERFERENCE} dummy:tiny --html {}", page.display()), "holds", "600 tokens");
    assert_eq!((&found["evidence"], &found["failed"]), (&json!("digests"), &json!(0)));
    assert_eq!(column(&found["injections"], "prefill_tokens"), json!([200, 200, 600, 600]));
    assert_eq!(column(&found["injections"], "place"), json!(["same_worker", "other_worker"].repeat(2)));
    for one in list(&found["injections"]) {
        let ratio = number(&one["overlapping"]["p90_ttft_ms"]) / number(&found["alone"]["p90_ttft_ms"]);
        assert_eq!(number(&one["ttft_index"]), ratio);
    }
    let (page, clean) = (std::fs::read_to_string(page).unwrap(), found["control_clean"].as_bool().unwrap());
    assert!(page.contains("<svg") && page.contains(if clean { "control is clean" } else { "control is not clean" }));
}

#[test]
fn injections_reach_the_worker_that_they_name_and_must_be_cold() {
    let servers = [Server::tiny(&[]), Server::tiny(&[])];
    let probe = format!("{INTERFERENCE} --repeats 2 --nonce n --url {}", servers[0].url);
    verdict(&format!("{probe} --url {}", servers[1].url), "holds", "No answer changed");
    let metrics = servers[1].get("/metrics").send().unwrap().text().unwrap();
    let prompts = metrics.lines().find(|line| line.starts_with("vllm:prompt_tokens_total")).unwrap();
    assert!(prompts.ends_with(" 1608"), "two of each size, and 8 tokens to wake it: {prompts}");
    assert_eq!(verdict(&probe, "inconclusive", "was cached")["control_clean"], Value::Null);
    refused(&format!("{probe} --url {}/v1", servers[0].url), "twice");
    refused(&format!("{probe} --rate 0"), "--rate must be");
}

#[test]
fn an_answer_that_changes_under_load_is_a_violation() {
    let (_server, url) = serve(Kind::Drifting);
    verdict(&format!("{INTERFERENCE} {url} --rate 500 --repeats 1"), "violated", "2.98e-8 apart");
}

#[test]
fn what_vllm_router_adds_to_a_chat_changes_nothing() {
    let server = Server::tiny(&[]);
    let messages = json!([{"role": "user", "content": "hi"}]);
    let plain = json!({"messages": messages, "max_tokens": 4, "temperature": 0, "return_logits_digests": true});
    let mut routed = json!({
        "stream": false, "logprobs": false, "no_stop_trim": false, "ignore_eos": false, "continue_final_message": false,
        "skip_special_tokens": true, "separate_reasoning": true, "stream_reasoning": true, "include_reasoning": true,
        "return_hidden_states": false,
    });
    routed.as_object_mut().unwrap().extend(plain.as_object().unwrap().clone());
    let [plain, routed] = [plain, routed].map(|body| server.call("/v1/chat/completions", &body));
    assert_eq!(routed["choices"], plain["choices"]);

    // It asks for a prompt's tokens at this route first, and at /tokenize once that is not found.
    let body = json!({"model": "dummy:tiny", "continue_final_message": false, "messages": messages});
    assert_eq!(server.post("/v1/chat/completions/render").json(&body).send().unwrap().status(), 404);
    assert_eq!(server.call("/tokenize", &body)["count"], plain["usage"]["prompt_tokens"]);
}
