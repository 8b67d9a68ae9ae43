//! Finds the runtime libraries that processes map, and keeps probes on them while they are in use.
//!
//! One thread follows the kernel's notices and owns the registry. It never touches a library
//! file, since any file system can hang: that work goes to a queue, by device.

mod coverage;
mod guard;
pub mod inventory;
pub mod notices;
mod probed;
mod registry;
mod watcher;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
pub use coverage::{Coverage, Facts, Mapped, User};
pub use notices::Notices;
pub use probed::{Content, Probed};
use wildmatch::WildMatch;

use self::probed::Opened;
use self::watcher::{Message, Watcher};
use crate::agent::wake::Waker;
use crate::agent::work_queue::with_timeout;
use crate::catalog::Runtime;
use crate::collect::bpf::Attacher;
use crate::collect::procfs::Host;

/// A watcher that has been silent for this long is stuck, and hipleak is not ready.
const STALLED_AFTER: Duration = Duration::from_secs(30);
/// How long the start or the end waits for a file system that may hang.
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);

/// Which libraries to probe.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Files to probe from the start, and for as long as hipleak runs.
    pub libraries: Vec<PathBuf>,
    /// Folders whose runtimes are probed in the same way, if they can be.
    pub folders: Vec<PathBuf>,
    /// Whether to probe other copies too: the system's, and all that processes map.
    pub discover: bool,
    /// Runtimes to leave alone.
    pub disabled_runtimes: Vec<Runtime>,
    /// Paths to leave alone.
    pub excluded_paths: Vec<WildMatch>,
    /// If set, only processes that descend from this one are looked at.
    pub ancestor: Option<u32>,
}

impl Options {
    fn system_libraries(&self, host: &Host) -> Vec<PathBuf> {
        if self.discover {
            host.system_libraries()
        } else {
            Vec::new()
        }
    }

    /// Why a library is to be left alone, if it is.
    fn exclusion(&self, opened: &Opened) -> Option<&'static str> {
        let path = opened.path.to_string_lossy();
        if self.disabled_runtimes.contains(&opened.runtime) {
            Some("--disable-runtime names its runtime")
        } else {
            self.excluded_paths
                .iter()
                .any(|pattern| pattern.matches(&path))
                .then_some("--exclude-library matches its path")
        }
    }
}

/// The runtime that a file is named like.
fn named_runtime(path: &Path) -> Option<Runtime> {
    Runtime::of_library(&crate::collect::elf::file_name(path))
}

/// The running discovery. Dropping it takes the probes off.
pub struct Discovery {
    post: Post,
    published: Arc<Mutex<Published>>,
    thread: Option<JoinHandle<()>>,
}

struct Published {
    coverage: Arc<Coverage>,
    at: Instant,
}

/// Sends the watcher a message and wakes it.
#[derive(Clone)]
struct Post(mpsc::Sender<Message>, Arc<Waker>);

impl Post {
    fn send(&self, message: Message) {
        if self.0.send(message).is_ok() {
            self.1.ring();
        }
    }
}

impl Discovery {
    /// Starts watching. Fails only if a library that the options name cannot be probed.
    pub fn start(options: Options, host: Host, attacher: Arc<Attacher>) -> Result<Self> {
        let (sender, inbox) = mpsc::channel();
        let post = Post(sender, Arc::new(Waker::new()?));
        let published = Arc::new(Mutex::new(Published {
            coverage: Arc::default(),
            at: Instant::now(),
        }));
        let watcher = Watcher::new(
            options,
            host,
            attacher,
            post.clone(),
            Arc::clone(&published),
        )?;
        let thread = std::thread::Builder::new()
            .name("discovery".into())
            .spawn(move || watcher.run(&inbox))
            .context("cannot start a thread")?;
        Ok(Self {
            post,
            published,
            thread: Some(thread),
        })
    }

    /// What is probed, and who maps it.
    pub fn coverage(&self) -> Arc<Coverage> {
        Arc::clone(
            &self
                .published
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .coverage,
        )
    }

    /// Whether the processes that ran at the start have been seen, and new ones still are.
    pub fn is_ready(&self) -> bool {
        let published = self
            .published
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        published.coverage.complete && published.at.elapsed() < STALLED_AFTER
    }

    /// Whether its thread has ended, which only a bug can cause.
    pub fn has_died(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Asks for a look at a process that calls a runtime but is not known to map one.
    pub fn survey(&self, pid: u32) {
        // The monitor asks again at each sample, which would pile up before a stuck watcher.
        if self.is_ready() {
            self.post.send(Message::Survey(pid));
        }
    }
}

impl Drop for Discovery {
    fn drop(&mut self) {
        self.post.send(Message::Stop);
        // A stuck watcher must not hold up the exit, which closes the links as well.
        let stuck = self
            .published
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .at
            .elapsed()
            > watcher::HOUSEKEEPING * 3;
        if let Some(thread) = self.thread.take().filter(|_| !stuck) {
            with_timeout("discovery", GIVE_UP_AFTER, move || thread.join());
        }
    }
}
