//! `probe stream`, against Rekindle and against a stand-in that cuts a marker in two.

use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::json;

use crate::harness::run;
use crate::probes::{column, refused, verdict};

#[test]
fn a_real_models_closing_token_comes_in_one_chunk() {
    let command = "probe stream HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 256 --tokens 8 --prompt-file";
    let file = tempfile::NamedTempFile::new().unwrap();
    let prompt = "<|im_start|>user\nWhat is 2 + 2? Answer briefly.<|im_end|>\n<|im_start|>assistant\n2 + 2 =";
    std::fs::write(&file, prompt).unwrap();
    let found = verdict(&format!("{command} {}", file.path().display()), "holds", "<|im_end|>");
    let last = found["chunks"].as_array().unwrap().last().unwrap();
    assert_eq!((&last["text"], &last["token_ids"]), (&json!("<|im_end|>"), &json!([2])));
    assert_eq!(found["text"], " 4<|im_end|>");
}

#[test]
fn an_answer_without_markers_is_inconclusive_and_still_shown() {
    for (family, marker) in [("qwen", "<tool_call>"), ("mistral", "[AVAILABLE_TOOLS]"), ("llama", "<|eot_id|>")] {
        let found =
            verdict(&format!("probe stream dummy:tiny --tokens 1 --family {family}"), "inconclusive", "no marker");
        assert!(found["prompt"].as_str().unwrap().contains(marker));
        assert_eq!(found["chunks"].as_array().unwrap().len(), 1);
    }
    refused("probe stream dummy:tiny --max-model-len 64", "maximum context length");
    refused("probe stream dummy:tiny --prompt-file missing.txt", "missing.txt");
}

#[test]
fn a_token_that_comes_across_chunks_is_a_violation() {
    let chunks = [
        json!({"text": "[TOOL", "token_ids": [5]}),
        json!({"text": "_CALLS] [{\"name\":\u{1b}[2J", "token_ids": [], "finish_reason": "stop"}),
    ];
    let stream: String = chunks.iter().map(|choice| format!("data: {}\n\n", json!({"choices": [choice]}))).collect();
    let router = Router::new()
        .route("/v1/models", get(async || Json(json!({"data": [{"id": "Mistral-7B"}]}))))
        .route("/tokenize", post(async || Json(json!({"tokens": [5]}))))
        .route("/v1/completions", post(async move || stream));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    runtime.spawn(axum::serve(listener, router).into_future());

    let found = verdict(&format!("probe stream --url {url}"), "violated", "[TOOL_CALLS] is one token");
    assert!(found["prompt"].as_str().unwrap().contains("[INST]"));
    assert_eq!(column(&found["markers"], "whole"), json!([false, true]));
    let table = run(&["probe", "stream", "--url", &url]).stdout;
    assert!(table.contains("across chunks 0 to 1") && !table.contains('\u{1b}'), "{table}");
}
