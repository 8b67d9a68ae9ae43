//! The servers and certificates that the tests set up for themselves.

pub mod alertmanager;
pub mod certificates;
pub mod prometheus;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use hipleak_testbed::{Process, cache, http, wait_for};

pub const HIPLEAK: &str = env!("CARGO_BIN_EXE_hipleak");

/// More iterations of a workload than any test waits for.
pub const FOREVER: [&str; 2] = ["-n", "1000000000"];

/// The path of a file of the checkout.
pub fn shipped(path: &str) -> PathBuf {
    cache::workspace().join(path)
}

/// The text of a file of the checkout.
pub fn read_shipped(path: &str) -> String {
    fs::read_to_string(shipped(path)).unwrap()
}

/// The address that follows `marker` in the log of a server that was told to pick a free port.
pub fn logged_address(server: &mut Process, marker: &str) -> SocketAddr {
    wait_for("a server to listen", || {
        assert!(server.is_running(), "the server ended at start");
        let log = server.stderr();
        log.split_once(marker)?
            .1
            .split([' ', '/', '\n'])
            .next()?
            .parse()
            .ok()
    })
}

/// Waits until Prometheus or Alertmanager is ready, and returns its address.
fn ready_address(server: &mut Process) -> SocketAddr {
    let address = logged_address(server, r#"msg="Listening on" address="#);
    wait_for("a server to be ready", || {
        matches!(http::get(address, "/-/ready"), Ok((200, _))).then_some(address)
    })
}
