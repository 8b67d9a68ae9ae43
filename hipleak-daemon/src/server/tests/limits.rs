//! Idle, slow and oversized clients.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rustix::process::{Resource, getrlimit, setrlimit};

use super::{PATIENCE, Reply, Running, bind, eventually, ready, request};
use crate::model::{Process, Snapshot};
use crate::output::metrics;
use crate::server::connection::Timeouts;
use crate::server::limit::MOST_CONNECTIONS;

const NEVER: Duration = PATIENCE.saturating_mul(10);

fn server(request: Duration, total: Duration) -> Running {
    let mut server = bind(None).unwrap();
    server.timeouts = Timeouts { request, total };
    let server = Running::new(server);
    server.publish(&large());
    server
}

/// A snapshot whose metrics do not fit the sockets' buffers, so that a slow reader stalls.
fn large() -> Snapshot {
    let process = |pid| Process {
        pid,
        comm: "x".repeat(2000),
        ..Process::default()
    };
    Snapshot {
        processes: (0..200).map(process).collect(),
        ..ready()
    }
}

fn stalled_reader(server: &Running) -> TcpStream {
    let stream = server.open(request("GET /metrics", ""));
    stream.peek(&mut [0]).unwrap();
    stream
}

/// Opens 1,000 connections, more than a default limit on descriptors leaves room for.
fn crowd(connect: impl Fn(usize) -> TcpStream) -> Vec<TcpStream> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    (0..1000).map(connect).collect()
}

fn is_open(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    matches!(stream.read(&mut [0]), Err(error) if error.kind() == ErrorKind::WouldBlock)
}

#[test]
fn a_thousand_idle_clients_stop_neither_a_new_scrape_nor_one_in_progress() {
    let server = server(NEVER, NEVER);
    let in_progress = stalled_reader(&server);
    let idle = crowd(|n| server.open(["", "GET /metrics HTTP/1.1\r\nHost: l"][n % 2]));

    let whole = metrics::render(&large());
    assert!(server.get("/metrics").body.as_bytes() == whole);
    assert!(Reply::read(in_progress).body.as_bytes() == whole);
    eventually(|| idle.iter().filter(|stream| is_open(stream)).count() <= MOST_CONNECTIONS);
    assert!(!is_open(&idle[0]) && is_open(&idle[999]));
}

#[test]
fn a_thousand_stalled_readers_stop_neither_a_new_scrape_nor_one_that_is_connecting() {
    let server = server(NEVER, NEVER);
    let mut connecting = server.open("");
    let mut stalled = crowd(|_| stalled_reader(&server));

    let whole = metrics::render(&large());
    assert!(server.get("/metrics").body.as_bytes() == whole);
    let sent = request("GET /metrics", "");
    connecting.write_all(sent.as_bytes()).unwrap();
    assert!(Reply::read(connecting).body.as_bytes() == whole);
    assert!(Reply::read(stalled.swap_remove(0)).body.len() < whole.len());
}

#[test]
fn a_request_that_never_ends_is_closed() {
    let server = server(Duration::from_millis(200), NEVER);
    let silent = server.open("");
    let mut dripping = server.open("GET /metrics HTTP/1.1\r\nX: ");
    eventually(|| dripping.write_all(b"x").is_err());
    eventually(|| !is_open(&silent));
}

#[test]
fn an_answer_that_is_never_read_is_abandoned() {
    let server = server(Duration::from_secs(2), Duration::from_secs(3));
    let mut stalled = stalled_reader(&server);
    // Only a write shows that the other side has closed, short of reading all that it sent.
    eventually(|| stalled.write_all(b"\n").is_err());
}

#[test]
fn oversized_headers_are_refused() {
    let server = server(NEVER, NEVER);
    let header = |size| format!("Cookie: {}\r\n", "x".repeat(size));
    assert_eq!(server.ask("GET /health", &header(15_000)).status, 200);
    assert_eq!(server.ask("GET /health", &header(17_000)).status, 431);
    let many = "X: y\r\n".repeat(101);
    assert_eq!(server.ask("GET /health", &many).status, 431);
}
