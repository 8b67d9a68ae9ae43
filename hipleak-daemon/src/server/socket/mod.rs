//! The Unix socket on which the daemon hands out its latest snapshot, call sites included.
//!
//! A client sends one line of JSON, the request. The daemon answers with a line for the header and
//! one for each process, so it never holds more than one process's JSON, and hangs up.

mod client;
mod server;
#[cfg(test)]
pub(crate) mod tests;

use std::io;
use std::os::fd::OwnedFd;

pub(crate) use client::fetch_named;
pub use client::{Error, fetch};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
pub use server::serve;

#[derive(Serialize, Deserialize)]
struct Request {
    /// The one process that is wanted, or none for all.
    pid: Option<u32>,
    /// Leaves out those that this cannot mean.
    #[serde(default)]
    name: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Header<D> {
    taken_at: f64,
    daemon: D,
    /// How many lines follow, so that a reply that was cut short cannot pass for a whole one.
    processes: usize,
}

/// A socket that is neither listening nor connected yet, which `std` cannot make.
fn unconnected() -> io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
    Ok(rustix::net::socket_with(
        family,
        kind,
        SocketFlags::CLOEXEC,
        None,
    )?)
}
