use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Mutex;

use tempfile::TempDir;

use super::*;
use crate::files::{Files, read_json};

const CONFIG: &str = "config.json";
const LIST: &str = "list.json";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    Status(u16),
    /// Announces the file, and then sends an error page for it.
    ErrorPage,
    /// Hangs up in the middle of the file.
    Interrupted,
    /// Hangs up without an answer.
    Unreachable,
}

/// A hub on loopback with one repository, in which `list.json` holds the digit that its commit is made of.
struct FakeHub {
    endpoint: String,
    cache: TempDir,
    /// The digit of the commit that `main` is at, and what goes wrong.
    state: Arc<Mutex<(char, Fault)>>,
    /// The path of each GET so far.
    downloads: Arc<Mutex<Vec<String>>>,
}

impl FakeHub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(('1', Fault::None)));
        let hub = Self { endpoint, cache: TempDir::new().unwrap(), state, downloads: Arc::default() };
        let (state, downloads) = (Arc::clone(&hub.state), Arc::clone(&hub.downloads));
        std::thread::spawn(move || {
            for stream in listener.incoming().take(100).flatten() {
                answer(stream, *state.lock().unwrap(), &mut downloads.lock().unwrap());
            }
        });
        hub
    }

    fn set(&self, main: char, fault: Fault) {
        *self.state.lock().unwrap() = (main, fault);
    }

    fn offline(&self, revision: &str) -> Hub {
        let client = HFClient::builder().endpoint(&self.endpoint).cache_dir(self.cache.path()).token("secret");
        Hub::offline(client.retry_base_delay(Duration::ZERO), "owner/name", revision).unwrap()
    }

    fn online(&self, revision: &str) -> Result<Hub> {
        self.offline(revision).connect(CONFIG)
    }
}

fn answer(mut stream: TcpStream, (main, fault): (char, Fault), downloads: &mut Vec<String>) {
    let head: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, path, ..] = head[0].split(' ').collect::<Vec<_>>()[..] else { return };
    downloads.extend((method == "GET").then(|| path.to_owned()));
    let (revision, file) = path.trim_start_matches("/owner/name/resolve/").split_once('/').unwrap();
    let digit = if revision == "main" { main } else { revision.chars().last().unwrap() };
    let body = if file == CONFIG { "{}".to_owned() } else { format!("[{digit}]") };
    let (status, length, sent) = match (fault, method) {
        (Fault::Unreachable, _) => return,
        _ if !head.iter().any(|line| line.ends_with("Bearer secret")) => (401, 0, ""),
        _ if ![CONFIG, LIST].contains(&file) => (404, 0, ""),
        (Fault::Status(status), _) => (status, 0, ""),
        (_, "HEAD") => (200, body.len(), ""),
        (Fault::ErrorPage, _) => (403, 9, "Forbidden"),
        (Fault::Interrupted, _) => (200, body.len(), &body[..1]),
        (Fault::None, _) => (200, body.len(), &body[..]),
    };
    let (commit, etag) = (digit.to_string().repeat(40), body.bytes().map(usize::from).sum::<usize>());
    let headers =
        format!("content-length: {length}\r\netag: \"{etag}\"\r\nx-repo-commit: {commit}\r\nconnection: close");
    write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\n\r\n{sent}").ok();
}

fn list(hub: Hub) -> Option<Vec<u32>> {
    Files::Hub(hub).load(LIST, read_json).unwrap()
}

#[test]
fn the_cache_serves_what_was_downloaded_when_offline_or_when_the_hub_fails() {
    let hub = FakeHub::start();
    assert_eq!(list(hub.offline("main")), None);
    assert!(hub.offline("main").missing(LIST, "").to_string().contains("HF_HUB_OFFLINE"));
    assert_eq!(list(hub.online("main").unwrap()), Some(vec![1]));
    assert_eq!(list(hub.offline("main")), Some(vec![1]));
    for fault in [Fault::Unreachable, Fault::Status(503), Fault::Status(403)] {
        hub.set('2', fault);
        assert_eq!(list(hub.online("main").unwrap()), Some(vec![1]));
    }
}

#[test]
fn files_come_from_the_commit_that_the_revision_had_at_the_start() {
    let hub = FakeHub::start();
    let opened_before = hub.online("main").unwrap();
    hub.set('2', Fault::None);
    assert_eq!(list(opened_before), Some(vec![1]));
    assert_eq!(list(hub.online("main").unwrap()), Some(vec![2]));
    assert_eq!(list(hub.offline("main")), Some(vec![2]));
    assert_eq!(list(hub.online("v3").unwrap()), Some(vec![3]));
    assert_eq!(hub.online("main").unwrap().fetch("absent.json").unwrap(), None);
}

#[test]
fn a_refusal_names_its_cause_and_a_remedy() {
    let hub = FakeHub::start();
    for (fault, cause, remedy) in [
        (Fault::Status(401), "401", "HF_TOKEN"),
        (Fault::Status(403), "403", "HF_TOKEN"),
        (Fault::Status(404), "no such model", "--revision"),
        (Fault::Status(500), "500", "try again"),
        (Fault::Unreachable, "connection", "check the network"),
    ] {
        hub.set('1', fault);
        let message = hub.online("main").err().unwrap().to_string();
        assert!(message.contains("owner/name") && message.contains(cause) && message.contains(remedy), "{message}");
    }
}

#[test]
fn a_failed_download_leaves_nothing_that_is_trusted() {
    for (fault, cause) in [(Fault::ErrorPage, "9 bytes arrived instead of 3"), (Fault::Interrupted, "connection")] {
        let hub = FakeHub::start();
        let online = hub.online("main").unwrap();
        hub.set('1', fault);
        let message = online.fetch(LIST).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
        let offline = hub.offline("main").fetch(LIST).unwrap_err().to_string();
        assert!(offline.contains("did not finish"), "{offline}");
        hub.set('1', Fault::None);
        assert_eq!(std::fs::read(online.fetch(LIST).unwrap().unwrap()).unwrap(), b"[1]");
    }
}

#[test]
fn a_damaged_cache_entry_is_downloaded_again() {
    let hub = FakeHub::start();
    std::fs::write(hub.online("main").unwrap().fetch(LIST).unwrap().unwrap(), "[").unwrap();
    assert_eq!(list(hub.online("main").unwrap()), Some(vec![1]));
}

#[test]
fn servers_that_start_together_download_each_file_once() {
    let hub = FakeHub::start();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(list(hub.online("main").unwrap()), Some(vec![1])));
        }
    });
    assert_eq!(hub.downloads.lock().unwrap().len(), 2);
}
