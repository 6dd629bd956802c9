//! Text that is held back, and the rules that end an answer.

use serde_json::{Value, json};

use crate::harness::{EOS, TEXT, TestServer, list, merged, script, text};

/// Makes the model say `bytes` and end, and checks the text, the finish reason and the stop reason in both forms.
#[track_caller]
fn check(server: &TestServer, bytes: &[u8], fields: Value, expected: (&str, &str, Value)) {
    let script = script(bytes.iter().map(|&byte| byte.into()).chain([EOS]));
    let choice = server.choice(TEXT, &text(merged(&script, fields)));
    let found =
        (choice["text"].as_str().unwrap(), choice["finish_reason"].as_str().unwrap(), choice["stop_reason"].clone());
    assert_eq!(found, expected);
}

#[test]
fn a_character_split_across_tokens_streams_whole() {
    let server = TestServer::start();
    check(&server, "é🔥".as_bytes(), json!({}), ("é🔥", "stop", Value::Null));
    check(&server, "é🔥".as_bytes(), json!({"max_tokens": 4}), ("é\u{fffd}", "length", Value::Null));
}

#[test]
fn no_part_of_a_stop_string_leaks_and_no_held_text_is_lost() {
    let server = TestServer::start();
    check(&server, b"123456", json!({"stop": "345"}), ("12", "stop", json!("345")));
    check(
        &server,
        b"123456",
        json!({"stop": ["9", "345"], "include_stop_str_in_output": true}),
        ("12345", "stop", json!("345")),
    );
    check(&server, b"123456", json!({"stop": "349"}), ("123456", "stop", Value::Null));
    check(&server, b"123456", json!({"stop": "567"}), ("123456", "stop", Value::Null));
    check(&server, b"123456", json!({"stop": "345", "max_tokens": 4}), ("1234", "length", Value::Null));
    check(&server, b"123456", json!({"stop": "349", "stop_token_ids": [b'5']}), ("1234", "stop", json!(b'5')));
}

#[test]
fn nothing_stops_an_answer_before_min_tokens() {
    let server = TestServer::start();
    for fields in [
        json!({"logit_bias": {"65": 100}, "stop": "A"}),
        json!({"logit_bias": {"65": 100}, "stop_token_ids": [65]}),
        json!({"logit_bias": {EOS.to_string(): 100}}),
    ] {
        let tokens = |min_tokens| {
            let request = text(merged(&fields, json!({"min_tokens": min_tokens, "return_token_ids": true})));
            let choice = server.choice(TEXT, &request);
            assert_eq!(choice["finish_reason"], "stop");
            list(&choice["token_ids"]).len()
        };
        assert_eq!((tokens(0), tokens(5)), (1, 6), "{fields}");
    }
}
