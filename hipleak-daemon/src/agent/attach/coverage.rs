//! What the attach thread tells the agent.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::catalog::Resource;
use crate::collect::discovery::Facts;
use crate::model::Library;
use crate::model::observation::Pause;

/// What is probed, and who maps it.
#[derive(Default)]
pub struct Coverage {
    /// Whether the processes that ran at the start have been seen.
    pub complete: bool,
    /// The runtime libraries.
    pub libraries: Vec<Library>,
    /// The processes that map a runtime, by pid.
    pub users: BTreeMap<u32, User>,
    /// By pid, the families of resources whose probes are or have been off for a process.
    pub pauses: BTreeMap<u32, BTreeMap<Resource, Pause>>,
    /// Attempts to inspect or attach to a library that failed.
    pub failures: u64,
    /// Mmap events that were lost.
    pub lost_notices: u64,
}

/// A process that maps a runtime.
#[derive(Clone)]
pub struct User {
    /// Changes with an exec or a reused pid.
    pub incarnation: u64,
    /// When the process started, in clock ticks.
    pub start_ticks: u64,
    /// Its runtime libraries.
    pub libraries: Vec<Mapped>,
}

/// One process's use of one library.
#[derive(Clone)]
pub struct Mapped {
    /// The library.
    pub facts: Arc<Facts>,
    /// Whether the process may have called it before the probes were in place.
    pub late: bool,
    /// Whether the process was seen to map it, so that it can have made few calls unseen.
    pub witnessed: bool,
}
