//! The port, tried on loopback. TLS is tried with other programs, in `tests/monitoring`.

mod config;
mod limits;
mod passwords;
mod reports;

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use super::Server;
use crate::model::Snapshot;
use crate::output::{metrics, page};

/// When a test stops waiting and fails.
const PATIENCE: Duration = Duration::from_mins(1);

fn bind(config: Option<&Path>) -> anyhow::Result<Server> {
    Server::bind((Ipv4Addr::LOCALHOST, 0).into(), config)
}

/// A server on a thread of its own, which ends when this is dropped.
struct Running {
    address: SocketAddr,
    monitor: Option<watch::Sender<Arc<Snapshot>>>,
    _stop: oneshot::Sender<()>,
}

impl Running {
    fn new(server: Server) -> Self {
        let address = server.listener.local_addr().unwrap();
        assert_eq!(server.url(), format!("http://{address}"));
        let (monitor, latest) = watch::channel(Arc::default());
        let (stop, stopped) = oneshot::channel();
        std::thread::spawn(move || {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().build().unwrap().block_on(async {
                tokio::select! {
                    () = server.serve(latest) => {}
                    _ = stopped => {}
                }
            });
        });
        Self {
            address,
            monitor: Some(monitor),
            _stop: stop,
        }
    }

    fn publish(&self, snapshot: &Snapshot) {
        let monitor = self.monitor.as_ref().unwrap();
        monitor.send(Arc::new(snapshot.clone())).unwrap();
    }

    fn open(&self, sent: impl AsRef<[u8]>) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(sent.as_ref()).unwrap();
        stream
    }

    fn ask(&self, line: &str, headers: &str) -> Reply {
        Reply::read(self.open(request(line, headers)))
    }

    fn get(&self, path: &str) -> Reply {
        self.ask(&format!("GET {path}"), "")
    }
}

fn request(line: &str, headers: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n")
}

struct Reply {
    status: u16,
    head: String,
    body: String,
}

impl Reply {
    fn read(mut stream: TcpStream) -> Self {
        let mut bytes = Vec::new();
        // A refusal that leaves input unread ends in a reset.
        let end = stream.read_to_end(&mut bytes);
        let text = String::from_utf8(bytes).unwrap();
        let Some((head, body)) = text.split_once("\r\n\r\n") else {
            panic!("no reply: {end:?}");
        };
        Self {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            head: head.to_owned(),
            body: body.to_owned(),
        }
    }

    fn header(&self, name: &str) -> &str {
        let mut lines = self.head.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        value.unwrap_or_else(|| panic!("no {name} in {}", self.head))
    }
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn config_file(content: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    file
}

fn ready() -> Snapshot {
    let mut snapshot = Snapshot::default();
    snapshot.daemon.ready = true;
    snapshot
}

#[test]
fn metrics_follow_the_latest_snapshot() {
    let server = Running::new(bind(None).unwrap());
    for snapshot in [Snapshot::default(), ready()] {
        server.publish(&snapshot);
        let reply = server.get("/metrics?ignored=1");
        assert_eq!(reply.status, 200);
        assert_eq!(reply.header("content-type"), metrics::CONTENT_TYPE);
        assert_eq!(reply.body.as_bytes(), metrics::render(&snapshot));
    }
}

#[test]
fn the_page_may_run_no_script() {
    let reply = Running::new(bind(None).unwrap()).get("/");
    assert_eq!(reply.body, page::render(&Snapshot::default(), false));
    assert_eq!(reply.header("content-type"), "text/html; charset=utf-8");
    let policy = reply.header("content-security-policy");
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("script"));
}

#[test]
fn health_is_good_only_between_ready_and_the_monitors_end() {
    let mut server = Running::new(bind(None).unwrap());
    assert_eq!(server.get("/health").status, 503);
    server.publish(&ready());
    assert_eq!(server.get("/health").status, 200);
    server.monitor = None;
    assert_eq!(server.get("/health").status, 503);
}

#[test]
fn health_fails_while_no_snapshot_comes() {
    let server = Running::new(Server {
        stale_after: Duration::from_millis(300),
        ..bind(None).unwrap()
    });
    server.publish(&ready());
    eventually(|| server.get("/health").body.contains("hangs"));
    eventually(|| {
        server.publish(&ready());
        server.get("/health").status == 200
    });
}

#[test]
fn head_has_the_length_and_no_body() {
    let server = Running::new(bind(None).unwrap());
    let length = server.get("/metrics").body.len().to_string();
    let reply = server.ask("HEAD /metrics", "");
    assert_eq!(
        (reply.status, reply.header("content-length"), &*reply.body),
        (200, &*length, "")
    );
}

#[test]
fn other_paths_methods_and_protocols_are_refused() {
    let server = Running::new(bind(None).unwrap());
    assert_eq!(server.get("/report").status, 404);
    let reply = server.ask("POST /metrics", "");
    assert_eq!((reply.status, reply.header("allow")), (405, "GET, HEAD"));
    assert_eq!(Reply::read(server.open("hello\r\n\r\n")).status, 400);
}

#[test]
fn a_client_that_has_closed_its_side_is_still_answered() {
    let server = Running::new(bind(None).unwrap());
    let stream = server.open("GET /metrics HTTP/1.0\r\n\r\n");
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(Reply::read(stream).status, 200);
}
