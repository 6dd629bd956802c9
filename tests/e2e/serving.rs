//! What only the process shows of the server: its flags, its log and its signals.

use std::io::{BufRead, BufReader, Read};
use std::process::Command;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{PATIENCE, Server};
use crate::probes::refused;

#[track_caller]
fn wait_for_log(server: &Server, text: &str) {
    let pause = Duration::from_millis(10);
    for _ in 0..PATIENCE.div_duration_f32(pause) as usize {
        if server.log().contains(text) {
            return;
        }
        thread::sleep(pause);
    }
    panic!("no {text:?} in the log:\n{}", server.log());
}

#[test]
fn the_log_has_ids_and_figures_but_no_prompt_answer_or_key() {
    let server = Server::tiny(&["--api-key", "secret-one", "--api-key", "secret-two"]);
    let send = |id: &str, key: &str, body: Value| {
        server.post("/v1/completions").bearer_auth(key).header("X-Request-Id", id).json(&body).send().unwrap().status()
    };
    let answer = json!({"prompt": "secret prompt", "structured_outputs": {"choice": ["secret answer"]}});
    assert_eq!(send("r1", "secret-one", answer.clone()), 200);
    assert_eq!(send("r2", "secret-three", answer), 401);
    assert_eq!(send("r3", "secret-two", json!({"prompt": "a", "max_tokens": "secret value"})), 400);
    assert_eq!(send("r4", "secret-two", json!({"prompt": "a", "request_id": "r5\nforged"})), 200);
    wait_for_log(&server, r#"finished id="r5\nforged""#);

    let log = server.log();
    let figures =
        r#"finished id="r1" prompt_tokens=13 device_cached=0 host_cached=0 completion_tokens=14 first_token_ms="#;
    assert!(log.contains(figures), "{log}");
    assert!(log.contains(r#"refused id="r2" method=POST path="/v1/completions" status=401"#), "{log}");
    assert!(!log.contains("secret"), "{log}");
}

#[test]
fn the_parsers_can_be_named_over_the_templates_choice() {
    let request = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "logit_bias": {"65": 100}});
    let template = ["--chat-template", "{{ messages[0].content }}<think>", "--enable-auto-tool-choice"];
    for (flags, field, status_with_tools) in
        [(&[][..], "reasoning", 400), (&["--reasoning-parser", "none", "--tool-call-parser", "hermes"], "content", 200)]
    {
        let server = Server::tiny(&[&template[..], flags].concat());
        assert_eq!(server.call("/v1/chat/completions", &request)["choices"][0]["message"][field], "AA");
        let mut with_tools = request.clone();
        with_tools["tools"] = json!([{"type": "function", "function": {"name": "f"}}]);
        assert_eq!(server.post("/v1/chat/completions").json(&with_tools).send().unwrap().status(), status_with_tools);
    }
}

#[test]
fn flags_that_would_serve_something_else_than_was_meant_are_refused() {
    refused("serve --served-model-name mine dummy:tiny", "give MODEL before --served-model-name");
    refused("serve dummy:tiny --api-key=", "cannot be empty");
    refused("serve dummy:tiny --tool-call-parser mistral", "expected hermes or none");
}

/// Signals the server in the middle of a stream, and gives the rest of that stream and the exit code.
#[cfg(unix)]
fn interrupted(signals: &[&str], max_tokens: usize) -> (String, Option<i32>) {
    let mut server = Server::tiny(&["--threads", "1"]);
    let request = json!({"prompt": "a", "stream": true, "max_tokens": max_tokens, "logit_bias": {"65": 100}});
    let mut stream = BufReader::new(server.post("/v1/completions").json(&request).send().unwrap());
    let mut text = String::new();
    stream.read_line(&mut text).unwrap();
    for signal in signals {
        // The shell's own `kill` is there even where no package has installed one.
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{signal} {}", server.child.id())])
                .status()
                .unwrap()
                .success()
        );
        wait_for_log(&server, "finishing the requests in flight");
    }
    // A stream that is cut off ends in an error.
    _ = stream.read_to_string(&mut text);
    (text, server.child.wait().unwrap().code())
}

#[cfg(unix)]
#[test]
fn a_signal_lets_requests_finish_and_a_second_cuts_them_off() {
    for signal in ["TERM", "INT"] {
        let (stream, code) = interrupted(&[signal], 1000);
        assert_eq!(
            (stream.matches(r#""text":"A""#).count(), stream.ends_with("[DONE]\n\n"), code),
            (1000, true, Some(0))
        );
    }
    let (stream, code) = interrupted(&["TERM", "INT"], 32_000);
    assert_eq!((stream.contains("[DONE]"), code), (false, Some(2)));
}
