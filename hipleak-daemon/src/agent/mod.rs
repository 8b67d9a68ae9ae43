//! The one loop's state: it joins the kernel's counts, discovery and `/proc` into snapshots.
//!
//! Nothing here blocks. Whatever could goes to a `worker`, and its answer joins a later sample.

mod blind_spots;
mod budget;
mod diagnosis;
pub mod evidence;
mod faults;
mod footprint;
mod forecast;
mod memory;
mod meter;
mod pool;
mod roster;
mod sampler;
mod selection;
mod tracked;
pub mod wake;
pub mod work_queue;
mod worker;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
pub use diagnosis::conclude;
use hipleak_common::Tally;
pub use memory::Memories;
pub use selection::{Filter, Selection};

use self::budget::Budget;
use self::faults::Faults;
use self::memory::Memory;
use self::roster::Roster;
use self::sampler::Sampler;
use self::worker::Worker;
use crate::analysis::verdict::Sensitivity;
use crate::collect::bpf::{self, Attacher, Probes, Tables};
use crate::collect::discovery::{self, Coverage, Discovery};
use crate::collect::procfs::Host;
use crate::model::{Daemon, Loss, Process, Snapshot};

/// The longest that events wait in the ring buffer, and the time between checks of the budget.
const PULSE: Duration = Duration::from_secs(1);
/// The pause between drains, which bounds what a flood of events costs hipleak.
const BREATHER: Duration = Duration::from_millis(20);
/// How long the first sample waits for the libraries that are in use at the start.
const START_UP: Duration = Duration::from_secs(20);

/// What to watch, and how.
#[derive(Clone, Debug)]
pub struct Options {
    /// The kernel's tables.
    pub probes: bpf::Options,
    /// The libraries.
    pub discovery: discovery::Options,
    /// The processes.
    pub selection: Selection,
    /// How many of them a snapshot holds.
    pub max_processes: usize,
    /// How much evidence a leak needs.
    pub sensitivity: Sensitivity,
    /// The share of a core that probes may cost one process.
    pub overhead_budget: Option<f64>,
    /// The kernel log.
    pub kmsg: PathBuf,
}

/// One sample.
pub struct Round {
    /// The live processes. The casualties and the state folder are left to the caller.
    pub snapshot: Snapshot,
    /// The last evidence about the processes that have ended since the sample before.
    pub ended: Vec<Process>,
}

/// Watches the host's GPU processes. Dropping it takes the probes off.
pub struct Monitor {
    discovery: Discovery,
    attacher: Arc<Attacher>,
    tables: Arc<Tables>,
    sampler: Sampler,
    roster: Roster,
    budget: Option<Budget>,
    faults: Faults,
    sweeper: Worker<(), ()>,
    /// [`Tally::Orphanings`] at the last sweep of the handle table.
    swept: u64,
    max_processes: usize,
}

impl Monitor {
    /// Loads the probes, and puts them on the libraries that are known or in use.
    pub fn start(options: Options, host: &Host) -> Result<Self> {
        let Probes {
            attacher,
            tables,
            events,
        } = Probes::load(options.probes, host)?;
        let to_sweep = Arc::clone(&tables);
        let monitor = Self {
            roster: Roster::start(&options, host.clone(), Arc::clone(&tables))?,
            discovery: Discovery::start(options.discovery, host.clone(), Arc::clone(&attacher))?,
            sampler: Sampler::start(events, host.clone())?,
            budget: options
                .overhead_budget
                .map(|share| Budget::new(share, Arc::clone(&tables))),
            faults: Faults::open(&options.kmsg),
            sweeper: Worker::start("sweeper", 1, move |()| to_sweep.sweep_handles())?,
            swept: 0,
            max_processes: options.max_processes,
            attacher,
            tables,
        };
        let start = Instant::now();
        while !monitor.discovery.is_ready() && start.elapsed() < START_UP {
            std::thread::sleep(BREATHER / 4);
        }
        Ok(monitor)
    }

    /// Goes on from the histories of an earlier run. Call it before the first sample.
    pub fn recall(&mut self, memories: Memories) {
        self.roster.recall(memories);
    }

    /// Whether those histories show that a process of the earlier run lives on.
    pub fn recalls(&self, pid: u32) -> bool {
        self.roster.recalls(pid)
    }

    /// The histories that a later run needs.
    pub fn memories(&self) -> Memories {
        self.roster.memories()
    }

    /// Keeps up with the probes until `deadline`, or until `interrupt` is readable.
    pub fn follow(&mut self, deadline: Instant, interrupt: BorrowedFd) {
        loop {
            self.sampler.pump();
            if let Some(budget) = &mut self.budget {
                budget.check(PULSE, &self.discovery.coverage());
            }
            let now = Instant::now();
            if now >= deadline || wake::wait([interrupt], deadline.min(now + BREATHER)) {
                return;
            }
            wake::wait([interrupt, self.sampler.as_fd()], deadline.min(now + PULSE));
        }
    }

    /// Reads every count, and judges it.
    pub fn sample(&mut self) -> Result<Round> {
        ensure!(
            !self.discovery.has_died(),
            "the search for libraries has crashed; please report this with the log above"
        );
        self.sampler.pump();
        let coverage = self.discovery.coverage();
        let windows = self
            .budget
            .as_mut()
            .map(Budget::take_windows)
            .unwrap_or_default();
        let taken_at = unix_seconds();
        // Before the roll call, since a fault is often a process's last act.
        self.faults.poll(&mut self.roster.processes);
        let ended = self.roster.sample(
            taken_at,
            &coverage,
            &windows,
            &self.discovery,
            &mut self.sampler,
        );
        self.sweep();

        let ranked = self.roster.worst_first();
        let processes: Vec<_> = ranked
            .iter()
            .take(self.max_processes)
            .map(|process| process.describe())
            .collect();
        let daemon = Daemon {
            unexported_processes: (ranked.len() - processes.len()) as u64,
            ..self.describe(&coverage)
        };
        Ok(Round {
            snapshot: Snapshot {
                taken_at,
                processes,
                daemon,
            },
            ended,
        })
    }

    fn sweep(&mut self) {
        self.sweeper.answers().for_each(drop);
        let orphanings = self.tables.tally(Tally::Orphanings);
        if orphanings != self.swept && self.sweeper.ask(()) {
            self.swept = orphanings;
        }
    }

    fn describe(&self, coverage: &Coverage) -> Daemon {
        let tally = |which| self.tables.tally(which);
        let lost = |loss| match loss {
            Loss::RingFull => tally(Tally::RingFull),
            Loss::Stack => tally(Tally::StackSkipped) + self.sampler.dropped_stacks(),
            Loss::HandleTableFull => tally(Tally::HandleTableFull),
            Loss::ProcessTableFull => tally(Tally::ProcessTableFull),
            Loss::ThreadTableFull => tally(Tally::ThreadTableFull),
            Loss::UnreadableHandle => tally(Tally::UnreadableHandle),
            Loss::MappingNotice => coverage.lost_notices,
        };
        Daemon {
            ready: self.discovery.is_ready(),
            entry_only: self.attacher.is_entry_only(),
            multi_links: self.attacher.uses_multi_links(),
            links: Attacher::open_links(),
            libraries: coverage.libraries.clone(),
            attach_failures: coverage.failures,
            late_processes: self.roster.late_processes,
            losses: Loss::ALL.map(|loss| (loss, lost(loss))).into(),
            kernel_log_readable: self.faults.are_visible(),
            faults: self.faults.totals.clone(),
            ..Daemon::default()
        }
    }
}

/// The time of day.
pub fn unix_seconds() -> f64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64()
}
