//! What the daemon does about its findings: it logs them, and keeps them past any death.

mod exits;
mod journal;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use self::exits::Exits;
use self::journal::Journal;
use crate::agent::{self, Agent};
use crate::analysis::tracker::{Checkpoint, Round};
use crate::collect::procfs::Host;
use crate::model::{Ending, Finding, Process, Snapshot, State};
use crate::store::Store;

/// The worst live processes have a report on the disk too, in case hipleak dies with them.
const MOST_LIVE_REPORTS: usize = 32;
/// The seconds between two writes of a report or the checkpoint while something grows, and of the
/// checkpoint otherwise.
const REFRESH: f64 = 30.0;
const REFRESH_AT_REST: f64 = 300.0;
/// The kernel's idea of when it booted moves by a little between runs of hipleak.
const SAME_START: f64 = 2.0;

/// The daemon's lasting record.
pub struct Evidence {
    store: Store,
    journal: Journal,
    exits: Exits,
    /// The stored reports of live processes, by pid.
    on_disk: HashMap<u32, Process>,
    checkpoint_at: f64,
}

impl Evidence {
    /// Takes over from the last run: its checkpoint, and the processes that have ended since.
    pub fn resume(store: Store, host: &Host, agent: &mut Agent) -> Self {
        let mut checkpoint = agent.of_the_living(store.load_state().unwrap_or_default());
        let has_same_start = |report: &Process| {
            let start = host
                .process(report.pid)
                .map(|process| host.started_at(process.stat().start_ticks));
            start.is_ok_and(|start| (start - report.started_at).abs() <= SAME_START)
        };
        let evidence = Self::open(
            store,
            &mut checkpoint,
            has_same_start,
            agent::unix_seconds(),
        );
        agent.tracker.restore(checkpoint);
        evidence
    }

    fn open(
        store: Store,
        checkpoint: &mut Checkpoint,
        has_same_start: impl Fn(&Process) -> bool,
        at: f64,
    ) -> Self {
        let reports = store.reports();
        let mut evidence = Self {
            store,
            journal: Journal::default(),
            exits: Exits::default(),
            on_disk: HashMap::new(),
            checkpoint_at: at,
        };
        for mut report in reports {
            if report.ended.is_some() {
                evidence.exits.list(&report);
            // Setting the clock moves every start time. The checkpoint goes by ticks since boot.
            } else if has_same_start(&report) || checkpoint.contains(report.pid) {
                checkpoint.add_sites_of(&report);
                evidence.on_disk.insert(report.pid, report);
            } else if report.cleared_at.is_none() {
                report.ended = Some(Ending {
                    at,
                    oom_killed: false,
                });
                report.notes.push(Finding::Text(
                    "The process ended while hipleak was not running, so when and how is unknown."
                        .to_owned(),
                ));
                evidence.close_report(report);
            }
        }
        evidence
    }

    /// Acts on a sample, and completes its snapshot.
    pub fn record(&mut self, round: Round, agent: &Agent) -> Snapshot {
        self.keep_round(round, || agent.checkpoint())
    }

    /// Writes the checkpoint, and what else still waits.
    pub fn close(self, agent: &Agent) {
        self.store.save_state(agent.checkpoint());
    }

    fn keep_round(
        &mut self,
        Round {
            mut snapshot,
            ended,
        }: Round,
        checkpoint: impl FnOnce() -> Checkpoint,
    ) -> Snapshot {
        let at = snapshot.taken_at;
        let mut has_news = ended.iter().any(Process::is_grave);
        for process in ended {
            self.journal.forget(process.pid);
            self.close_report(process);
        }
        has_news |= self.journal.follow(&snapshot.processes);
        for (rank, process) in snapshot.processes.iter().enumerate() {
            self.follow(process, rank < MOST_LIVE_REPORTS);
        }
        let refresh = if snapshot.processes.iter().any(is_notable) {
            REFRESH
        } else {
            REFRESH_AT_REST
        };
        if has_news || (at - self.checkpoint_at).abs() > refresh {
            self.store.save_state(checkpoint());
            self.checkpoint_at = at;
        }
        self.exits.fill_in(&mut snapshot);
        snapshot.daemon.store_failures = self.store.failures();
        snapshot
    }

    /// Brings the stored report of a live process up to date.
    fn follow(&mut self, process: &Process, has_room: bool) {
        if self.seal_if_graver(process) {
            return;
        }
        let is_current = |kept: &Process| {
            (kept.state, kept.critical, kept.cleared_at) == (process.state, process.critical, None)
                && (process.observed_at - kept.observed_at).abs() < REFRESH
        };
        if !is_notable(process) {
            self.remove_from_disk(process.pid);
        } else if has_room && !self.on_disk.get(&process.pid).is_some_and(is_current) {
            self.keep(process.clone());
        }
    }

    fn close_report(&mut self, process: Process) {
        let pid = process.pid;
        self.exits.count(&process);
        if self.seal_if_graver(&process) {
            // The stored report says more than this one.
        } else if is_notable(&process) || !process.faults.is_empty() {
            self.keep(process);
        } else {
            self.remove_from_disk(pid);
        }
        self.on_disk.remove(&pid);
    }

    /// Evidence is never replaced by less: the report of a leak stays once the leak has cleared.
    fn seal_if_graver(&mut self, process: &Process) -> bool {
        let graver = self
            .on_disk
            .get_mut(&process.pid)
            .filter(|kept| kept.is_grave() && !process.is_grave());
        let Some(kept) = graver else {
            return false;
        };
        if kept.cleared_at.is_none() {
            kept.cleared_at = Some(process.observed_at);
            let time = crate::output::time(process.observed_at);
            kept.notes.push(Finding::Text(format!(
                "By {time} the growth had ended or was given back."
            )));
            self.store.keep_report(kept.clone());
        }
        true
    }

    fn keep(&mut self, process: Process) {
        // A report is filed under its start time, which the last run may have had a little off.
        if (self.on_disk.get(&process.pid))
            .is_some_and(|kept| kept.started_at.to_bits() != process.started_at.to_bits())
        {
            self.remove_from_disk(process.pid);
        }
        self.store.keep_report(process.clone());
        self.on_disk.insert(process.pid, process);
    }

    fn remove_from_disk(&mut self, pid: u32) {
        if let Some(kept) = self.on_disk.remove(&pid) {
            self.store.forget_report(pid, kept.started_at);
        }
    }
}

/// Whether there is anything to keep.
fn is_notable(process: &Process) -> bool {
    process.state != State::Stable
        || process.is_grave()
        || process.warning.is_some()
        || process.diagnosis.is_some()
}
