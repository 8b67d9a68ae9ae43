//! The state folder: reports and histories that outlive the daemon.
//!
//! No failure in here reaches the monitor. Each is counted, and costs at most a warning.

pub(crate) mod file;
pub(crate) mod folder;
mod group;
pub(crate) mod names;
mod queue;
mod shelf;
#[cfg(test)]
mod tests;
mod trouble;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

pub use file::Unusable;
use folder::Folder;
pub use group::{group_id, how_to_get_access};
use queue::Queue;
use serde::Serialize;
use serde::de::DeserializeOwned;
use shelf::{Change, Fill, Shelf};
use trouble::{Kind, Trouble};

use crate::analysis::caller;
use crate::model::Process;

/// Where the state folder is unless `--state-dir` says otherwise.
pub const DEFAULT_DIR: &str = "/var/lib/hipleak";

/// How long a slow disk may hold up the daemon's exit.
const FLUSH_TIME: Duration = Duration::from_secs(if cfg!(test) { 120 } else { 1 });

/// The daemon's side of the state folder. Dropping it writes what still waits.
pub struct Store {
    shared: Arc<Shared>,
    /// Disconnects when the writer is done.
    done: Mutex<mpsc::Receiver<()>>,
}

struct Shared {
    dir: PathBuf,
    group: Option<u32>,
    queue: Queue,
    trouble: Trouble,
}

impl Store {
    /// Opens the folder, making it if need be. Besides hipleak's user, only `group` can read it.
    ///
    /// If it cannot be written now, each later write tries again.
    pub fn open(dir: &Path, group: Option<u32>) -> Self {
        let shared = Arc::new(Shared {
            dir: dir.to_owned(),
            group,
            queue: Queue::default(),
            trouble: Trouble::default(),
        });
        let shelf = shared.claim().map_err(|error| shared.failed(dir, &error));
        let (working, done) = mpsc::channel();
        let writer = Arc::clone(&shared);
        let spawned = thread::Builder::new().name("store".into()).spawn(move || {
            writer.write_until_closed(shelf.ok());
            drop(working);
        });
        if let Err(error) = spawned {
            shared.failed(dir, &error);
        }
        let done = Mutex::new(done);
        Self { shared, done }
    }

    /// Writes that failed, and stored files that could not be used.
    pub fn failures(&self) -> u64 {
        self.shared.trouble.count()
    }

    /// Keeps a report, in place of any with the same pid and start time.
    pub fn keep_report(&self, process: Process) {
        let name = names::report(process.pid, process.started_at);
        self.push(name, Change::Report(shelf::worth(&process), fill(process)));
    }

    /// Removes a report, if it is kept.
    pub fn forget_report(&self, pid: u32, started_at: f64) {
        self.push(names::report(pid, started_at), Change::Remove);
    }

    /// The reports on the disk, oldest first. [`Store::open`] has warned of any that are unusable.
    pub fn reports(&self) -> Vec<Process> {
        let stored = stored_reports(&self.shared.dir, None).unwrap_or_default();
        stored.reports
    }

    /// Keeps the monitor's histories, in place of the last ones.
    pub fn save_state<T: Serialize + Send + 'static>(&self, state: T) {
        self.push(names::HISTORY.to_owned(), Change::History(fill(state)));
    }

    /// The histories on the disk, if there are any of this shape.
    pub fn load_state<T: DeserializeOwned>(&self) -> Option<T> {
        let Shared { dir, trouble, .. } = &*self.shared;
        let loaded = file::read(&Folder::open(dir).ok()?, names::HISTORY);
        // `open` has warned of everything but content of another shape.
        if let Err(problem @ Unusable::Damaged(_)) = &loaded {
            let path = dir.join(names::HISTORY);
            trouble.report(Kind::Reading, format_args!("{} {problem}", path.display()));
        }
        loaded.ok()
    }

    fn push(&self, name: String, change: Change) {
        if let Some(dropped) = self.shared.queue.push(name, change) {
            let error = io::Error::other("the disk does not keep up");
            self.shared.failed(&self.shared.dir.join(dropped), &error);
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.shared.queue.close();
        if let Ok(done) = self.done.get_mut()
            && done.recv_timeout(FLUSH_TIME) == Err(mpsc::RecvTimeoutError::Timeout)
        {
            let error = io::Error::other("the disk is too slow to wait for");
            self.shared.failed(&self.shared.dir, &error);
        }
    }
}

impl Shared {
    fn claim(&self) -> io::Result<Shelf> {
        Shelf::claim(&self.dir, self.group, &self.trouble)
    }

    fn write_until_closed(&self, mut held: Option<Shelf>) {
        while let Some((name, change)) = self.queue.pop() {
            let claimed = held.take().map_or_else(|| self.claim(), Ok);
            let written = claimed.and_then(|claimed| held.insert(claimed).apply(&name, change));
            if let Err(error) = written {
                if error.kind() == ErrorKind::NotFound {
                    // The folder was removed. The next write makes it again.
                    held = None;
                }
                self.failed(&self.dir.join(name), &error);
            }
        }
    }

    fn failed(&self, path: &Path, error: &io::Error) {
        let fix = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "; free some space",
            ErrorKind::PermissionDenied
            | ErrorKind::ReadOnlyFilesystem
            | ErrorKind::NotADirectory
            | ErrorKind::AlreadyExists => "; give --state-dir a folder that hipleak can write",
            _ => "",
        };
        let what = format_args!("cannot keep evidence in {}: {error}{fix}", path.display());
        self.trouble.report(Kind::Writing, what);
    }
}

/// Puts off the encoding, so that it costs the writer's thread and not the caller's.
fn fill(content: impl Serialize + Send + 'static) -> Fill {
    Box::new(move |out| file::write(out, &content))
}

/// What a reader finds in a state folder.
#[derive(Default)]
pub struct Stored {
    /// The reports, oldest first.
    pub reports: Vec<Process>,
    /// The report files that could not be used.
    pub unusable: Vec<(PathBuf, Unusable)>,
}

/// Reads the stored reports of one pid, or of all. It needs no daemon and changes nothing.
pub fn stored_reports(dir: &Path, pid: Option<u32>) -> io::Result<Stored> {
    let folder = Folder::open(dir)?;
    let mut stored = Stored::default();
    for name in folder.names()? {
        if names::pid_of_report(&name).is_some_and(|found| pid.is_none_or(|pid| pid == found)) {
            match file::read::<Process>(&folder, &name) {
                Ok(mut report) => {
                    // Release 0.1 stored no caller.
                    report.caller = report.caller.take().or_else(|| caller::of(&report));
                    stored.reports.push(report);
                }
                Err(problem) => stored.unusable.push((dir.join(name), problem)),
            }
        }
    }
    stored
        .reports
        .sort_by(|a, b| a.observed_at.total_cmp(&b.observed_at));
    Ok(stored)
}

/// The pids that have a stored report, in rising order. None, if the folder cannot be read.
pub fn stored_pids(dir: &Path) -> Vec<u32> {
    let names = Folder::open(dir).and_then(|folder| folder.names());
    let mut pids: Vec<_> = (names.iter().flatten())
        .filter_map(|name| names::pid_of_report(name))
        .collect();
    pids.sort_unstable();
    pids.dedup();
    pids
}
