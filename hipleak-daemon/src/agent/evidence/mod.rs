//! What the daemon does about its findings: it logs them, and keeps them past any death.

mod casualties;
mod journal;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use self::casualties::Casualties;
use self::journal::Journal;
use crate::agent::{self, Agent};
use crate::analysis::tracker::Round;
use crate::collect::procfs::Host;
use crate::model::{Ending, Process, Snapshot, State};
use crate::store::Store;

/// The worst live processes have a report on the disk too, in case hipleak dies with them.
const MOST_LIVE_REPORTS: usize = 32;
const REFRESH_REPORTS: Duration = Duration::from_secs(30);
const SAVE_HISTORIES: Duration = Duration::from_mins(5);
/// The kernel's idea of when it booted moves by a little between runs of hipleak.
const SAME_START: f64 = 2.0;

/// The daemon's lasting record.
pub struct Evidence {
    store: Store,
    journal: Journal,
    casualties: Casualties,
    /// The live processes that have a report on the disk, by pid.
    on_disk: HashMap<u32, OnDisk>,
    histories_saved_at: Instant,
}

struct OnDisk {
    started_at: f64,
    state: State,
    at: Instant,
}

impl Evidence {
    /// Takes over from the last run: its histories, and the processes that have ended since.
    pub fn resume(store: Store, host: &Host, agent: &mut Agent) -> Self {
        agent.restore(store.load_state().unwrap_or_default());
        let reports = store.reports();
        let mut evidence = Self {
            store,
            journal: Journal::default(),
            casualties: Casualties::default(),
            on_disk: HashMap::new(),
            histories_saved_at: Instant::now(),
        };
        for mut report in reports {
            let has_same_start = host.process(report.pid).is_ok_and(|process| {
                let start = host.started_at(process.stat().start_ticks);
                (start - report.started_at).abs() <= SAME_START
            });
            // Setting the clock moves every start time. The histories go by ticks since boot.
            let lives_on = has_same_start || agent.tracker.restored().contains(report.pid);
            if report.ended.is_some() {
                evidence.casualties.list(&report);
            } else if lives_on {
                evidence.note_on_disk(&report);
            } else {
                report.ended = Some(Ending {
                    at: agent::unix_seconds(),
                    oom_killed: false,
                });
                report.notes.push(
                    "The process ended while hipleak was not running, so when and how is unknown."
                        .to_owned(),
                );
                evidence.bury(report);
            }
        }
        evidence
    }

    /// Acts on a sample, and completes its snapshot.
    pub fn record(
        &mut self,
        Round {
            mut snapshot,
            ended,
        }: Round,
        agent: &Agent,
    ) -> Snapshot {
        for process in ended {
            self.journal.forget(process.pid);
            self.bury(process);
        }
        let verdict_changed = self.journal.follow(&snapshot.processes);
        for (rank, process) in snapshot.processes.iter().enumerate() {
            let is_current =
                |kept: &OnDisk| kept.state == process.state && kept.at.elapsed() < REFRESH_REPORTS;
            if process.state == State::Stable {
                self.remove_from_disk(process.pid);
            } else if rank < MOST_LIVE_REPORTS
                && !self.on_disk.get(&process.pid).is_some_and(is_current)
            {
                self.keep(process.clone());
            }
        }
        if verdict_changed || self.histories_saved_at.elapsed() > SAVE_HISTORIES {
            self.save_histories(agent);
        }
        self.casualties.fill_in(&mut snapshot);
        snapshot.daemon.store_failures = self.store.failures();
        snapshot
    }

    /// Writes the histories, and what else still waits.
    pub fn close(mut self, agent: &Agent) {
        self.save_histories(agent);
    }

    fn save_histories(&mut self, agent: &Agent) {
        self.store.save_state(agent.checkpoint());
        self.histories_saved_at = Instant::now();
    }

    fn bury(&mut self, process: Process) {
        let (pid, oom_killed) = (
            process.pid,
            process.ended.is_some_and(|ending| ending.oom_killed),
        );
        self.casualties.count(&process);
        if process.state != State::Stable || oom_killed || !process.faults.is_empty() {
            self.keep(process);
            self.on_disk.remove(&pid);
        } else {
            self.remove_from_disk(pid);
        }
    }

    fn keep(&mut self, process: Process) {
        // A report is filed under its start time, which the last run may have had a little off.
        if self
            .on_disk
            .get(&process.pid)
            .is_some_and(|kept| kept.started_at.to_bits() != process.started_at.to_bits())
        {
            self.remove_from_disk(process.pid);
        }
        self.note_on_disk(&process);
        self.store.keep_report(process);
    }

    fn note_on_disk(&mut self, process: &Process) {
        self.on_disk.insert(
            process.pid,
            OnDisk {
                started_at: process.started_at,
                state: process.state,
                at: Instant::now(),
            },
        );
    }

    fn remove_from_disk(&mut self, pid: u32) {
        if let Some(kept) = self.on_disk.remove(&pid) {
            self.store.forget_report(pid, kept.started_at);
        }
    }
}
