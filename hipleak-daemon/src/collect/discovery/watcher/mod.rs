//! The discovery thread: its loop, and how it keeps up with the processes.

mod libraries;
mod sightings;

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use self::libraries::Attached;
use self::sightings::Sighting;
use super::notices::{Notice, Notices};
use super::registry::{PATIENCE, Process, Registry};
use super::{Options, Post, Published};
use crate::agent::work_queue::{Settings, WorkQueue};
use crate::collect::bpf::Attacher;
use crate::collect::procfs::{Host, Mapping, ProcessDir};

/// How often ended processes and unused libraries are let go.
pub const HOUSEKEEPING: Duration = Duration::from_secs(1);
/// How often all processes are scanned, in case a notice was missed without a trace.
const RESCAN: Duration = Duration::from_mins(15);
/// The pause after notices of no interest, which bounds the cost of a host that execs all day.
const BREATHER: Duration = Duration::from_millis(5);
/// Past this many, the files known to be no runtime are forgotten and looked at again.
const MOST_ORDINARY_FILES: usize = 1 << 16;

pub enum Message {
    Survey(u32),
    Sighted(Box<Sighting>),
    Attached(Box<Attached>),
    Stop,
}

/// The files known to be no runtime, by a hash of their device, inode and path.
#[derive(Clone, Default)]
struct Ordinary(Arc<(RandomState, Mutex<HashSet<u64>>)>);

impl Ordinary {
    fn contains(&self, mapping: &Mapping) -> bool {
        self.hashes().contains(&self.hash(mapping))
    }

    fn insert(&self, mapping: &Mapping) {
        let mut hashes = self.hashes();
        if hashes.len() >= MOST_ORDINARY_FILES {
            hashes.clear();
        }
        hashes.insert(self.hash(mapping));
    }

    fn hash(&self, mapping: &Mapping) -> u64 {
        self.0
            .0
            .hash_one((mapping.device, mapping.inode, mapping.path.as_os_str()))
    }

    fn hashes(&self) -> MutexGuard<'_, HashSet<u64>> {
        self.0.1.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Watcher {
    options: Options,
    host: Host,
    attacher: Arc<Attacher>,
    post: Post,
    published: Arc<Mutex<Published>>,
    notices: Option<Notices>,
    /// When the notices were last read. Whatever the next ones tell of happened after it.
    notices_read_at: Instant,
    lost_notices: u64,
    /// Keyed by device, so that a file system that hangs stops only itself.
    files: WorkQueue,
    ordinary: Ordinary,
    registry: Registry,
    next_scan: Instant,
    /// No scan starts before this, so that scans take a tenth of the time at most.
    rested_at: Instant,
    /// When the first scan ended, until the files that it found have been dealt with.
    starting_since: Option<Instant>,
}

impl Watcher {
    pub fn new(
        options: Options,
        host: Host,
        attacher: Arc<Attacher>,
        post: Post,
        published: Arc<Mutex<Published>>,
    ) -> Result<Self> {
        let notices = Notices::open()
            .inspect_err(|error| log::warn!("no notices of new mappings ({error}), so hipleak polls /proc instead; allow perf_event_open"))
            .ok();
        let now = Instant::now();
        let mut watcher = Self {
            options,
            host,
            attacher,
            post,
            published,
            notices,
            notices_read_at: now,
            lost_notices: 0,
            files: WorkQueue::new(Settings {
                name: "files",
                threads: 64,
                backlog: 1 << 14,
                timeout: Duration::from_mins(1),
            }),
            ordinary: Ordinary::default(),
            registry: Registry::default(),
            next_scan: now,
            rested_at: now,
            starting_since: None,
        };
        watcher.pin_libraries()?;
        Ok(watcher)
    }

    pub fn run(mut self, inbox: &Receiver<Message>) {
        self.scan();
        self.starting_since = Some(Instant::now());
        let mut next_housekeeping = Instant::now();
        loop {
            // Jobs post before the queue goes idle, so all their news is in this round's messages.
            let settled = self.files.is_idle();
            let mut surveys = BTreeMap::new();
            let mut changed = false;
            for message in inbox.try_iter() {
                changed = true;
                match message {
                    Message::Survey(pid) => {
                        surveys.insert(pid, None);
                    }
                    Message::Sighted(sighting) => self.sighted(*sighting),
                    Message::Attached(attached) => self.attached(*attached),
                    Message::Stop => return self.close_all(),
                }
            }
            if self
                .starting_since
                .is_some_and(|since| (settled && !changed) || since.elapsed() > PATIENCE)
            {
                (self.starting_since, changed) = (None, true);
            }
            changed |= self.read_notices(&mut surveys);
            for (pid, mapped_after) in surveys {
                self.survey(pid, mapped_after);
            }
            if Instant::now() >= next_housekeeping {
                self.keep_house();
                (next_housekeeping, changed) = (Instant::now() + HOUSEKEEPING, true);
            }
            if changed {
                self.publish();
            }

            std::thread::sleep(BREATHER);
            let deadline = if self.starting_since.is_some() {
                Instant::now()
            } else {
                next_housekeeping
            };
            self.post
                .1
                .wait(self.notices.iter().flat_map(Notices::descriptors), deadline);
        }
    }

    /// Adds the processes that need a survey. Returns whether the registry has changed.
    fn read_notices(&mut self, surveys: &mut BTreeMap<u32, Option<Instant>>) -> bool {
        let Some(source) = &mut self.notices else {
            return false;
        };
        let since = std::mem::replace(&mut self.notices_read_at, Instant::now());
        let mut lost = source.may_have_lost();
        let mut notices = source.take();
        // A child forks, then execs, then maps, perhaps on three CPUs.
        notices.sort_by_key(|notice| {
            (
                !matches!(notice, Notice::Forked { .. }),
                !matches!(notice, Notice::Executed(_)),
            )
        });
        let mut changed = false;
        for notice in notices {
            match notice {
                Notice::Forked { parent, child } => changed |= self.inherit(parent, child, since),
                Notice::Executed(pid) => {
                    if self.registry.processes.remove(&pid).is_some() {
                        changed = true;
                        surveys.insert(pid, Some(since));
                    }
                }
                Notice::Mapped(pid, mapping) if self.is_of_interest(&mapping) => {
                    surveys.insert(pid, Some(since));
                }
                Notice::Mapped(..) => {}
                Notice::ThreadExited(pid) => {
                    if let Some(known) = self.registry.processes.get_mut(&pid) {
                        known.may_have_ended = true;
                    }
                }
                Notice::Lost(count) => {
                    (self.lost_notices, lost) = (self.lost_notices + count, true);
                }
            }
        }
        if lost {
            self.next_scan = Instant::now();
        }
        changed
    }

    /// A child maps what its parent does, and may outlive it without making a call for a while.
    fn inherit(&mut self, parent: u32, child: u32, born_after: Instant) -> bool {
        let Some(mut uses) = self
            .registry
            .processes
            .get(&parent)
            .map(|parent| parent.uses.clone())
        else {
            return false;
        };
        let Ok(process) = self.host.process(child) else {
            return false;
        };
        // Its counts are its own, so it is not late just because its parent was.
        for used in &mut uses {
            used.mapped_after = Some(born_after);
        }
        self.registry
            .process(child, process.stat().start_ticks)
            .uses = uses;
        // It may have executed something else already, or have inherited a file not yet opened.
        self.survey(child, None);
        true
    }

    fn keep_house(&mut self) {
        let is_scan_due = Instant::now() >= self.next_scan.max(self.rested_at);
        // Looking all processes up each time would be most of what they cost hipleak.
        let doubts_all = is_scan_due || self.notices.is_none();
        self.registry.processes.retain(|&pid, known| {
            let in_doubt = std::mem::take(&mut known.may_have_ended) || doubts_all;
            !known.uses.is_empty() && (!in_doubt || is_alive(&self.host, pid, known))
        });
        if is_scan_due {
            self.scan();
        }
        self.tend_libraries();
    }

    fn scan(&mut self) {
        let start = Instant::now();
        self.next_scan = start
            + if self.notices.is_some() {
                RESCAN
            } else {
                HOUSEKEEPING
            };
        match self.host.pids() {
            Ok(pids) => pids.into_iter().for_each(|pid| self.survey(pid, None)),
            Err(error) => log::error!("cannot list processes ({error}); check --path.procfs"),
        }
        self.rested_at = start + start.elapsed() * 10;
    }

    /// Brings one process's entry up to date with what it maps.
    fn survey(&mut self, pid: u32, mapped_after: Option<Instant>) {
        let Ok(process) = self.host.process(pid) else {
            return;
        };
        if process.stat().kernel_thread || !self.is_in_scope(&process) {
            return;
        }
        let Ok(mut mappings) = process.executable_mappings() else {
            return;
        };
        mappings.dedup_by(|a, b| is_same_file(a, b));
        let start_ticks = process.stat().start_ticks;
        if let Some(known) = self
            .registry
            .processes
            .get_mut(&pid)
            .filter(|known| known.start_ticks == start_ticks)
        {
            // An exiting process maps nothing, and its evidence still needs its libraries.
            if !mappings.is_empty() {
                known.uses.retain(|used| {
                    mappings
                        .iter()
                        .any(|mapping| is_same_file(mapping, &used.mapping))
                });
            }
            mappings.retain(|mapping| {
                !known
                    .uses
                    .iter()
                    .any(|used| used.is_settled() && is_same_file(mapping, &used.mapping))
            });
        }
        for mapping in mappings {
            if self.is_of_interest(&mapping) {
                self.open(pid, start_ticks, mapping, mapped_after);
            }
        }
    }

    fn is_of_interest(&self, mapping: &Mapping) -> bool {
        let may_be_given = || {
            self.registry
                .libraries
                .keys()
                .any(|&(_, inode)| inode == mapping.inode)
        };
        (self.options.discover || may_be_given()) && !self.ordinary.contains(mapping)
    }

    fn is_in_scope(&self, process: &ProcessDir) -> bool {
        self.options
            .ancestor
            .is_none_or(|ancestor| self.host.descends_from(process, ancestor))
    }

    fn publish(&self) {
        let mut coverage = self.registry.coverage();
        (coverage.complete, coverage.lost_notices) =
            (self.starting_since.is_none(), self.lost_notices);
        *self
            .published
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = Published {
            coverage: Arc::new(coverage),
            at: Instant::now(),
        };
    }
}

fn is_alive(host: &Host, pid: u32, known: &mut Process) -> bool {
    match host.process(pid) {
        Ok(process) => process.stat().start_ticks == known.start_ticks,
        Err(error) => {
            known.may_have_ended = true;
            error.kind() != io::ErrorKind::NotFound
        }
    }
}

fn is_same_file(a: &Mapping, b: &Mapping) -> bool {
    (a.device, a.inode) == (b.device, b.inode)
}
