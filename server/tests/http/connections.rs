//! Clients that leave, stall or crowd in.

use std::io::{Read, Write};
use std::net::TcpStream;

use rekindle_engine::TierSize;
use serde_json::{Value, json};

use crate::harness::{CHAT, TEXT, TestServer, chat, text};

/// Sends a request and reads nothing.
fn send(server: &TestServer, path: &str, body: &Value) -> TcpStream {
    let body = body.to_string();
    let mut socket = TcpStream::connect(server.address).unwrap();
    write!(socket, "POST {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    socket
}

#[test]
fn a_client_that_leaves_aborts_all_its_choices() {
    let server = TestServer::with(|engine, _| {
        (engine.max_model_len, engine.device_tier) = (Some(1 << 18), TierSize::Blocks(1 << 14));
    });
    // The last case never writes a chunk, so a failed write cannot be what tells the server.
    for (stream, token) in [(false, "65"), (true, "65"), (true, "256")] {
        let request = text(json!({"stream": stream, "n": 2, "max_tokens": 250_000, "logit_bias": {token: 100}}));
        let socket = send(&server, TEXT, &request);
        server.wait_for_metric("vllm:num_requests_running", 2.0);
        drop(socket);
        server.wait_for_metric("vllm:num_requests_running", 0.0);
        server.wait_for_metric("vllm:kv_cache_usage_perc", 0.0);
    }
    assert_eq!(server.metric("vllm:request_success_total"), 0.0);
}

#[test]
fn a_reader_that_stalls_holds_up_nobody_and_loses_nothing() {
    // The long name makes the stream some 9 MB, which is more than a socket's buffers hold.
    let server = TestServer::with(|_, config| config.served_model_names = vec!["m".repeat(20_000)]);
    let fields = json!({"model": null, "stream": true, "n": 4, "max_tokens": 110, "logit_bias": {"65": 100}});
    let mut stalled = send(&server, CHAT, &chat(fields));
    server.wait_for_metric("vllm:request_success_total", 4.0);
    server.post(TEXT, &text(json!({"model": null})));

    let mut stream = String::new();
    stalled.read_to_string(&mut stream).unwrap();
    assert_eq!(stream.matches(r#""content":"A""#).count(), 440);
    assert!(stream.ends_with("data: [DONE]\n\n"));
}
