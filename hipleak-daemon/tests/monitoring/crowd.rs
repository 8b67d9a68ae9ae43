//! The real daemon among a thousand clients that are idle or slow.

use std::collections::VecDeque;
use std::io::Write;
use std::iter;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixDatagram;

use hipleak_testbed::{Daemon, Puppet, Rocm, wait_until};
use rustix::process::{Resource, getrlimit, setrlimit};
use serde_json::json;

use crate::support::HIPLEAK;
use crate::support::prometheus::{Prometheus, job};

const CLIENTS: usize = 1000;
/// What they send: nothing, a request that never ends, and one whose answer they never read.
const OPENINGS: [&str; 3] = [
    "",
    "GET /metrics HTTP/1.1\r\nX-Slow: ",
    "GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n",
];

/// Clients that never hang up by themselves.
struct Crowd(SocketAddr, VecDeque<TcpStream>);

impl Crowd {
    fn gather(address: SocketAddr) -> Self {
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = limit.maximum;
        setrlimit(Resource::Nofile, limit).unwrap();
        let mut crowd = Self(address, VecDeque::new());
        crowd.admit(CLIENTS);
        crowd
    }

    /// Replaces the oldest, so that the daemon's timeouts do not end the trial.
    fn renew(&mut self) {
        self.admit(30);
        self.1.drain(..30);
    }

    fn admit(&mut self, count: usize) {
        for opening in OPENINGS.iter().cycle().take(count) {
            let mut stream = TcpStream::connect(self.0).unwrap();
            stream.write_all(opening.as_bytes()).unwrap();
            self.1.push_back(stream);
        }
    }
}

#[test]
#[ignore = "needs root, BPF and Prometheus; run cargo xtask test"]
fn it_stops_neither_the_counting_nor_the_watchdog_nor_prometheus() {
    let rocm = Rocm::selected();
    let socket = rocm.dir().join("notify");
    let systemd = UnixDatagram::bind(&socket).unwrap();
    systemd.set_nonblocking(true).unwrap();
    let daemon = Daemon::builder(HIPLEAK)
        .libraries(rocm.libraries())
        .env("NOTIFY_SOCKET", &socket)
        .env("WATCHDOG_USEC", "4000000")
        .args(["--interval", "1s"])
        .start();
    let prometheus = Prometheus::start(json!({"scrape_configs": [job("hipleak", daemon.address)]}));
    let mut puppet = Puppet::start(&rocm);
    puppet.load(rocm.hsa()).tell("init");
    let new_heartbeats = || {
        let mut message = [0; 256];
        let messages = iter::from_fn(|| {
            let length = systemd.recv(&mut message).ok()?;
            Some(String::from_utf8_lossy(&message[..length]).into_owned())
        });
        messages.filter(|text| text.contains("WATCHDOG=1")).count()
    };

    let mut crowd = Crowd::gather(daemon.address);
    for _ in 0..3 {
        new_heartbeats();
        let (made, _) = puppet.tell("create 1000").totals();
        let counted = format!(r#"hipleak_acquired_total{{resource="hsa_signal"}} == {made}"#);
        let mut heartbeats = 0;
        wait_until("the new count in Prometheus, and two heartbeats", || {
            crowd.renew();
            heartbeats += new_heartbeats();
            heartbeats >= 2 && !prometheus.query(&counted).is_empty()
        });
    }
}
