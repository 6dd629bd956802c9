//! Chat completions: their shape, thinking and tool calls.

use serde_json::{Value, json};

use crate::harness::{CHAT, TEXT, THINKING_TEMPLATE, TestServer, chat, list, merged, text};

const THOUGHT_AND_CALLS: [&str; 7] = [
    "<think>",
    "\nAsk.\n</thi",
    "nk>\n\nWait.\n",
    "<tool_call>",
    "\n{\"name\": \"add\", \"arguments\": {\"a\"",
    ": 1}}\n</tool_call>\n<tool",
    "_call>\n{\"name\": \"now\"}\n</tool_call>",
];

fn tools() -> Value {
    json!({"tools": [{"type": "function", "function": {"name": "add"}}, {"type": "function", "function": {"name": "now"}}]})
}

fn functions(choice: &Value) -> Value {
    list(&choice["message"]["tool_calls"]).iter().map(|call| call["function"].clone()).collect()
}

#[test]
fn a_chat_is_the_text_completion_of_its_rendered_prompt() {
    let server = TestServer::start();
    let evidence = json!({"return_token_ids": true, "return_logits_digests": true, "max_completion_tokens": 5});
    let request = chat(merged(&evidence, json!({"logprobs": true, "top_logprobs": 2})));
    let (reply, choice) = (server.post(CHAT, &request), server.choice(CHAT, &request));
    assert_eq!((&reply["object"], &choice["message"]["role"]), (&json!("chat.completion"), &json!("assistant")));
    assert_eq!(reply["prompt_token_ids"], server.post("/tokenize", &request)["tokens"]);
    assert_eq!(reply["usage"]["completion_tokens"], 5);

    let plain =
        server.choice(TEXT, &text(merged(&evidence, json!({"prompt": reply["prompt_token_ids"], "logprobs": 0}))));
    assert_eq!((&choice["message"]["content"], &choice["logits_digests"]), (&plain["text"], &plain["logits_digests"]));
    let entries = list(&choice["logprobs"]["content"]);
    let logprobs: Value = entries.iter().map(|entry| entry["logprob"].clone()).collect();
    assert_eq!(logprobs, plain["logprobs"]["token_logprobs"]);
    assert!(entries.iter().all(|e| list(&e["top_logprobs"]).len() == 2 && e["top_logprobs"][0]["bytes"] == e["bytes"]));

    let first = &server.stream(CHAT, &request)[0];
    assert_eq!(first["object"], "chat.completion.chunk");
    assert_eq!(first["choices"][0]["delta"], json!({"role": "assistant", "content": ""}));
    assert_eq!(first["prompt_token_ids"], reply["prompt_token_ids"]);
    let scored = server.post(CHAT, &chat(json!({"prompt_logprobs": 0})));
    assert_eq!(list(&scored["prompt_logprobs"]).len(), list(&reply["prompt_token_ids"]).len());
}

#[test]
fn thinking_and_calls_are_split_alike_in_both_forms() {
    for markers_are_special in [false, true] {
        let (server, script) = TestServer::scripted(&THOUGHT_AND_CALLS, markers_are_special);
        let choice = server.choice(CHAT, &chat(merged(&script, tools())));
        let message = &choice["message"];
        assert_eq!(
            [&message["reasoning"], &message["reasoning_content"], &message["content"]],
            ["Ask.", "Ask.", "Wait."]
        );
        let expected = json!([{"name": "add", "arguments": "{\"a\": 1}"}, {"name": "now", "arguments": "{}"}]);
        assert_eq!((functions(&choice), &choice["finish_reason"]), (expected, &json!("tool_calls")));
        assert_ne!(message["tool_calls"][0]["id"], message["tool_calls"][1]["id"]);
    }
}

#[test]
fn the_request_decides_what_is_parsed_and_a_cut_shows() {
    let (server, script) = TestServer::scripted(&THOUGHT_AND_CALLS, false);
    let answer = |fields| server.choice(CHAT, &chat(merged(&merged(&script, tools()), fields)));

    let unparsed = answer(json!({"tool_choice": "none", "include_reasoning": false}));
    let content = format!("Wait.\n{}", THOUGHT_AND_CALLS[3..].concat());
    assert_eq!(
        unparsed["message"],
        json!({"role": "assistant", "content": content, "reasoning": null, "reasoning_content": null})
    );
    assert_eq!(unparsed["finish_reason"], "stop");
    assert_eq!(list(&functions(&answer(json!({"parallel_tool_calls": false})))).len(), 1);

    let cut = answer(json!({"max_tokens": 2}));
    assert_eq!((&cut["message"]["reasoning"], &cut["message"]["content"]), (&json!("Ask.\n</thi"), &Value::Null));
    let cut = answer(json!({"max_tokens": 5}));
    assert_eq!(
        (functions(&cut), &cut["finish_reason"]),
        (json!([{"name": "add", "arguments": "{\"a\""}]), &json!("length"))
    );
}

#[test]
fn text_held_back_for_a_stop_string_still_passes_the_parsers() {
    let (server, script) = TestServer::scripted(&THOUGHT_AND_CALLS, false);
    let request = chat(merged(&script, tools()));
    let never_completed = format!("{}!", THOUGHT_AND_CALLS.concat());
    let held = server.choice(CHAT, &merged(&request, json!({"stop": never_completed})));
    assert_eq!(functions(&held), functions(&server.choice(CHAT, &request)));
    assert_eq!(held["message"]["reasoning"], "Ask.");
}

#[test]
fn the_prompt_decides_whether_plain_text_is_thinking() {
    let server = TestServer::with_template(THINKING_TEMPLATE);
    for (fields, field) in [
        (json!({}), "content"),
        (json!({"chat_template_kwargs": {"enable_thinking": false}}), "content"),
        (json!({"reasoning_effort": "none"}), "content"),
        (json!({"chat_template_kwargs": {"enable_thinking": true}}), "reasoning"),
        (json!({"reasoning_effort": "low"}), "reasoning"),
    ] {
        let choice = server.choice(CHAT, &chat(merged(&fields, json!({"logit_bias": {"65": 100}, "max_tokens": 3}))));
        let other = if field == "content" { "reasoning" } else { "content" };
        assert_eq!((&choice["message"][field], &choice["message"][other]), (&json!("AAA"), &Value::Null), "{fields}");
    }
}
