//! Keys, names and request ids.

use rekindle_server::{ApiKey, Server, ServerConfig};
use reqwest::Method;
use serde_json::{Value, json};

use crate::errors::check;
use crate::harness::{CHAT, CONTEXT, TEXT, TestServer, list, text};

#[test]
fn a_key_guards_every_route_but_health() {
    let server = TestServer::with(|_, config| config.api_keys = ["one", "two"].map(|key| key.parse().unwrap()).into());
    let posts = [TEXT, CHAT, "/tokenize", "/detokenize", "/reset_prefix_cache"].map(|path| (Method::POST, path));
    let gets = ["/v1/models", "/metrics", "/version", "/health/", "/unknown"].map(|path| (Method::GET, path));
    for (method, path) in posts.into_iter().chain(gets) {
        let request = |header: &str| server.request(method.clone(), path).header("Authorization", header);
        check(server.request(method.clone(), path), 401, None);
        for wrong in ["Bearer on", "Bearer onee", "Bearer ", "Basic one", "one"] {
            check(request(wrong), 401, None);
        }
        for right in ["Bearer one", "bearer two"] {
            assert_ne!(request(right).send().unwrap().status(), 401);
        }
    }
    assert_eq!(server.request(Method::GET, "/health").send().unwrap().status(), 200);
    assert!("".parse::<ApiKey>().is_err());
}

#[test]
fn the_model_answers_to_each_of_its_names_with_the_first() {
    let server = TestServer::with(|_, config| config.served_model_names = vec!["org/first".into(), "second".into()]);
    let models = server.get("/v1/models");
    let cards: Vec<_> = list(&models["data"]).iter().map(|card| json!([card["id"], card["max_model_len"]])).collect();
    assert_eq!(cards, [json!(["org/first", CONTEXT]), json!(["second", CONTEXT])]);
    assert_eq!(server.get("/v1/models/org/first")["id"], "org/first");
    for name in [json!("second"), Value::Null] {
        assert_eq!(server.post(TEXT, &text(json!({"model": name})))["model"], "org/first");
    }
    check(server.request(Method::POST, TEXT).json(&text(json!({}))), 404, Some("model"));
    assert_eq!(server.get("/version")["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn a_request_keeps_the_id_that_it_brings() {
    let server = TestServer::start();
    let response =
        server.request(Method::POST, TEXT).header("X-Request-Id", "r1").json(&text(json!({}))).send().unwrap();
    assert_eq!(response.headers()["x-request-id"], "r1");
    assert_eq!(response.json::<Value>().unwrap()["id"], "cmpl-r1");
    assert_eq!(server.post(TEXT, &text(json!({"request_id": "r2"})))["id"], "cmpl-r2");
}

#[tokio::test]
async fn a_port_in_use_is_named() {
    let first = Server::bind(&ServerConfig { port: 0, ..ServerConfig::default() }).await.unwrap();
    let port = first.address().port();
    let error = Server::bind(&ServerConfig { port, ..ServerConfig::default() }).await.unwrap_err().to_string();
    assert!(error.contains(&format!("127.0.0.1:{port}")) && error.contains("--port"), "{error}");
}
