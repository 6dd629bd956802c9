//! How a server ends: by a signal, or because its engine has died.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;

use reqwest::blocking::Response;
use serde_json::{Value, json};

use crate::harness::{Server, wait_until};
use crate::traffic::Figures;

const TEXT: &str = "/v1/completions";
/// More tokens than any test waits for.
const ENDLESS: usize = 250_000;

fn start(flags: &[&str]) -> Server {
    let sizes = ["--threads", "1", "--max-model-len", "262144", "--num-gpu-blocks-override", "32768"];
    Server::tiny(&[&sizes, flags].concat())
}

fn request(stream: bool, max_tokens: usize) -> Value {
    json!({"prompt": "a", "stream": stream, "max_tokens": max_tokens, "logit_bias": {"65": 100}})
}

/// A stream whose first token has come.
fn begin(server: &Server, max_tokens: usize) -> BufReader<Response> {
    let mut stream = BufReader::new(server.post(TEXT).json(&request(true, max_tokens)).send().unwrap());
    stream.fill_buf().unwrap();
    stream
}

/// The events of a stream that ends properly.
fn events(mut stream: impl Read) -> Vec<Value> {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let events = text.strip_suffix("data: [DONE]\n\n").expect("a stream ends with [DONE]").split_terminator("\n\n");
    events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}

fn connect(server: &Server) -> std::io::Result<TcpStream> {
    TcpStream::connect(server.url.trim_start_matches("http://"))
}

#[test]
fn a_signal_closes_the_port_and_lets_requests_finish() {
    for signal in ["TERM", "INT"] {
        let mut server = start(&["--shutdown-timeout", "600"]);
        let (short, endless) = (begin(&server, 1000), begin(&server, ENDLESS));
        server.signal(signal);
        wait_until(|| connect(&server).is_err());
        let events = events(short);
        assert_eq!((events.len(), &events[999]["choices"][0]["finish_reason"]), (1000, &json!("length")));
        assert!(server.child.try_wait().unwrap().is_none(), "a request is still open");
        drop(endless);
        assert_eq!(server.exit_code(), Some(0));
    }
}

#[test]
fn requests_that_outlast_the_timeout_get_an_error_and_no_client_can_delay_the_exit() {
    let mut server = start(&["--shutdown-timeout", "1"]);
    let mut unfinished = connect(&server).unwrap();
    unfinished.write_all(b"POST /tokenize HTTP/1.1\r\nContent-").unwrap();
    let stream = begin(&server, ENDLESS);
    let whole = server.post(TEXT).json(&request(false, ENDLESS));
    let whole = thread::spawn(|| whole.send().unwrap());
    Figures::when(&server, |figures| figures.running() == 2);

    server.signal("TERM");
    let (last, whole) = (events(stream).pop().unwrap(), whole.join().unwrap());
    assert_eq!((&last["error"]["code"], whole.status().as_u16()), (&json!(503), 503));
    assert_eq!(whole.json::<Value>().unwrap(), last);
    assert_eq!(server.exit_code(), Some(0));
}

#[test]
fn a_second_signal_exits_at_once() {
    let mut server = start(&["--shutdown-timeout", "100000"]);
    let mut stream = begin(&server, ENDLESS);
    server.signal("TERM");
    server.wait_for_log("signal again");
    server.signal("INT");
    assert_eq!(server.exit_code(), Some(130));
    assert!(stream.read_to_end(&mut Vec::new()).is_err(), "a stream that is cut must not look complete");
}

#[test]
fn if_the_engine_dies_its_requests_get_the_cause_and_the_process_fails() {
    for stream in [false, true] {
        let mut server = start(&["--inject-fault", "engine-panic"]);
        let response = server.post(TEXT).json(&request(stream, 5)).send().unwrap();
        assert_eq!(response.status(), if stream { 200 } else { 500 });
        let reply = if stream { events(response).pop().unwrap() } else { response.json().unwrap() };
        let message = reply["error"]["message"].as_str().unwrap();
        assert!(reply["error"]["code"] == 500 && message.starts_with("the engine has stopped: "), "{reply}");
        assert_eq!(server.exit_code(), Some(2));
        server.wait_for_log(&format!("error: {message}"));
    }
}
