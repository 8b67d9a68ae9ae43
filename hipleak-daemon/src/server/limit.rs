//! Bounds the open connections without ever turning a new one away.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::task::JoinHandle;

/// The most connections that are open at once.
pub const MOST_CONNECTIONS: usize = 128;

/// Set once a connection has been let in and is receiving its answer.
pub type Answering = Arc<AtomicBool>;

/// The open connections, oldest first. Dropping this closes them.
#[derive(Default)]
pub struct Connections(Vec<Connection>);

struct Connection {
    peer: IpAddr,
    answering: Answering,
    task: JoinHandle<()>,
}

impl Connections {
    /// Starts a connection's task, closing another connection if the limit is reached.
    pub fn admit<F>(&mut self, peer: IpAddr, connection: impl FnOnce(Answering) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.0.retain(|open| !open.task.is_finished());
        if self.0.len() >= MOST_CONNECTIONS {
            let groups: Vec<_> = self.0.iter().map(Connection::group).collect();
            if let Some(index) = oldest_of_largest_group(&groups) {
                self.0.remove(index);
            }
        }
        let answering = Answering::default();
        self.0.push(Connection {
            peer,
            task: tokio::spawn(connection(Arc::clone(&answering))),
            answering,
        });
    }
}

impl Connection {
    fn group(&self) -> Group {
        (self.peer, self.answering.load(Ordering::Relaxed))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A client's address, and whether the connection is being answered.
type Group = (IpAddr, bool);

/// A crowd pushes out its own kind: idle connections never cut off a scrape in progress, stalled
/// readers never cut off a handshake, and one host's flood never touches another host.
fn oldest_of_largest_group(groups: &[Group]) -> Option<usize> {
    let mut sizes = HashMap::<Group, usize>::new();
    for group in groups {
        *sizes.entry(*group).or_default() += 1;
    }
    let largest = sizes.values().max();
    groups.iter().position(|group| sizes.get(group) == largest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_pushes_out_its_own_oldest() {
        let [a, b] = [1, 2].map(|host| IpAddr::from([127, 0, 0, host]));
        for (groups, evicted) in [
            ([(a, true), (a, false), (a, false)], 1),
            ([(a, false), (a, true), (a, true)], 1),
            ([(b, false), (a, false), (a, false)], 1),
            ([(b, false), (a, false), (a, true)], 0),
        ] {
            assert_eq!(oldest_of_largest_group(&groups), Some(evicted));
        }
    }
}
