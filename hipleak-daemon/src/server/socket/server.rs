//! The daemon's end of the socket.

use std::io;
use std::os::unix::net;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::SocketAddrUnix;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{self, JoinSet};
use tokio::time::{sleep, timeout};

use super::{Header, Request, unconnected};
use crate::server::{Latest, Name};
use crate::store::folder::{Folder, Lock};
use crate::store::names;

/// More wait their turn. Each one served keeps a snapshot alive.
pub const MOST_CLIENTS: usize = 8;
const LONGEST_REQUEST: u64 = 1024;
const REQUEST_TIME: Duration = Duration::from_secs(1);
const CLIENT_TIME: Duration = Duration::from_secs(10);

/// Binds the socket at once, and returns the future that answers on it.
///
/// The future needs a tokio runtime with I/O and time. Dropping it removes the socket.
pub fn serve(
    dir: &Path,
    group: Option<u32>,
    latest: Latest,
) -> io::Result<impl Future<Output = ()> + Send + use<>> {
    let (listener, claim) = bind(dir, group).map_err(|error| {
        let socket = dir.join(names::SOCKET);
        let message = format!("cannot listen on {}: {error}", socket.display());
        io::Error::new(error.kind(), message)
    })?;
    Ok(async move {
        let _claim = claim;
        match UnixListener::from_std(listener) {
            Ok(listener) => accept(listener, latest).await,
            Err(error) => log::warn!("cannot answer `hipleak status` and `report`: {error}"),
        }
    })
}

/// The right to the socket's name.
struct Claim {
    folder: Folder,
    _lock: Lock,
}

impl Drop for Claim {
    fn drop(&mut self) {
        // A socket that stays behind refuses clients, which they take the same way.
        drop(self.folder.remove(names::SOCKET));
    }
}

fn bind(dir: &Path, group: Option<u32>) -> io::Result<(net::UnixListener, Claim)> {
    let (folder, lock) = Folder::claim(dir, group, names::SOCKET_LOCK)?;
    let claim = Claim {
        _lock: lock,
        folder,
    };
    claim.folder.remove(names::SOCKET)?;
    let socket = unconnected()?;
    let address = SocketAddrUnix::new(claim.folder.address(names::SOCKET))?;
    rustix::net::bind(&socket, &address)?;
    // Nobody can connect before `listen`, so the umask leaves no window.
    claim.folder.guard_socket(names::SOCKET)?;
    rustix::net::listen(&socket, 64)?;
    let listener = net::UnixListener::from(socket);
    listener.set_nonblocking(true)?;
    Ok((listener, claim))
}

async fn accept(listener: UnixListener, latest: Latest) {
    let mut clients = JoinSet::new();
    loop {
        if clients.len() >= MOST_CLIENTS {
            clients.join_next().await;
        }
        match listener.accept().await {
            Ok((client, _)) => {
                clients.spawn(timeout(CLIENT_TIME, answer(client, latest.clone())));
            }
            Err(error) => {
                // Out of descriptors, most likely. Trying again at once would spin.
                log::debug!("cannot accept a client on the socket: {error}");
                sleep(Duration::from_millis(200)).await;
            }
        }
    }
}

async fn answer(mut client: UnixStream, latest: Latest) -> io::Result<()> {
    let mut line = String::new();
    let mut request = BufReader::new((&mut client).take(LONGEST_REQUEST));
    timeout(REQUEST_TIME, request.read_line(&mut line)).await??;
    let Request { pid, name } = serde_json::from_str(&line)?;
    let name = name.and_then(|name| name.parse::<Name>().ok());

    let snapshot = Arc::clone(&latest.borrow());
    let wanted: Vec<_> = (snapshot.processes.iter())
        .filter(|process| pid.is_none_or(|pid| pid == process.pid))
        .filter(|process| name.as_ref().is_none_or(|name| name.matches(process)))
        .collect();
    let header = Header {
        taken_at: snapshot.taken_at,
        daemon: &snapshot.daemon,
        processes: wanted.len(),
    };
    send(&mut client, &header).await?;
    for process in wanted {
        send(&mut client, process).await?;
        // Scrapes share this thread.
        task::yield_now().await;
    }
    Ok(())
}

async fn send(client: &mut UnixStream, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    client.write_all(&line).await
}
