//! The process table: observations in, a snapshot and commands out.
//!
//! `serve`, `run` and `backtest` all drive this, so each question has one answer.

mod alarms;
mod blind_spots;
mod carried;
mod checkpoint;
mod ending;
mod footprint;
mod meter;
mod pages;
mod process;
mod refusals;
mod scans;
#[cfg(test)]
pub(crate) mod tests;
mod workloads;

use std::collections::{BTreeMap, VecDeque};
use std::mem;

pub use self::checkpoint::Checkpoint;
pub use self::meter::Meter;
use self::meter::Moment;
pub use self::process::Tracked;
use self::workloads::Workloads;
use super::gate::Gate;
use super::limits;
use crate::model::observation::{Command, Observation, ProcessId, ProcessSample, Sample};
use crate::model::{Daemon, Fault, Process, Sensitivity, Snapshot};

/// How many programs that ended with no exit are remembered.
const MOST_EXECS: usize = 256;

/// One sample.
pub struct Round {
    /// The live processes. The state folder is left to the caller.
    pub snapshot: Snapshot,
    /// The last evidence about the processes that have ended since the sample before.
    pub ended: Vec<Process>,
}

#[derive(Default)]
pub struct Tracker {
    /// Judges the run as a whole, if this is one.
    pub gate: Option<Gate>,
    pub sensitivity: Sensitivity,
    processes: BTreeMap<u32, Tracked>,
    /// What an earlier run knew of the processes that have yet to be seen again.
    restored: Checkpoint,
    workloads: Workloads,
    ended: Vec<Process>,
    /// When each process that may have executed another program was last seen with the old one.
    execs: VecDeque<(ProcessId, f64)>,
    /// The time of the last sample, in Unix seconds.
    at: f64,
    /// The seconds that have passed, on a clock that is never set back.
    now: f64,
    daemon: Daemon,
    faults: BTreeMap<Fault, u64>,
    late_processes: u64,
    joined: u64,
}

impl Tracker {
    pub fn new(sensitivity: Sensitivity) -> Self {
        Self {
            sensitivity,
            faults: Fault::ALL.map(|fault| (fault, 0)).into(),
            ..Self::default()
        }
    }

    /// Goes on from an earlier run. Call it before the first sample.
    pub fn restore(&mut self, checkpoint: Checkpoint) {
        self.workloads.clone_from(&checkpoint.workloads);
        self.restored = checkpoint;
    }

    /// What the earlier run knew of the processes that have yet to be seen again.
    pub fn restored(&self) -> &Checkpoint {
        &self.restored
    }

    /// What a later run needs.
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint::of(self.worst_first(), &self.workloads)
    }

    pub fn processes(&self) -> &BTreeMap<u32, Tracked> {
        &self.processes
    }

    /// An answer about a process that has ended meanwhile is dropped.
    pub fn observe(&mut self, observation: Observation) -> Vec<Command> {
        let (now, crowd) = (self.now, self.processes.len());
        match observation {
            Observation::Sample(sample) => return self.sample(*sample),
            Observation::Workload(id, workload) => {
                self.with(id, |process| process.name(workload));
            }
            Observation::Usage(id, usage) => {
                self.with(id, |process| process.footprint.settle(usage, now, crowd));
            }
            Observation::Scan(id, outcome) => {
                self.with(id, |process| process.settle_scan(outcome, now));
            }
            Observation::Sites(id, resource, summary) => self.with(id, |process| {
                if let Some(meter) = process.meters.get_mut(&resource) {
                    meter.summary = summary;
                }
            }),
            Observation::Pages(id, found) => self.with(id, |process| process.pages.settle(found)),
            Observation::Scrape(id, scrape) => {
                let moment = self.advance(scrape.usage.at);
                let process = self.admit(&ProcessSample {
                    id,
                    started_at: moment.at,
                    ..ProcessSample::default()
                });
                process.observe_scrape(moment, scrape);
                self.judge();
            }
        }
        Vec::new()
    }

    /// The worst `most` processes as of the last sample, and those that have ended.
    pub fn round(&mut self, most: usize) -> Round {
        let ranked = self.worst_first();
        let processes: Vec<_> = ranked.iter().take(most).map(|p| p.describe()).collect();
        let daemon = Daemon {
            unexported_processes: (ranked.len() - processes.len()) as u64,
            late_processes: self.late_processes,
            faults: self.faults.clone(),
            deaths: self.workloads.deaths(self.at),
            ..self.daemon.clone()
        };
        let round = Round {
            snapshot: Snapshot {
                taken_at: self.at,
                processes,
                daemon,
            },
            ended: mem::take(&mut self.ended),
        };
        if let Some(gate) = &mut self.gate {
            gate.record(self.now, &round);
        }
        round
    }

    fn with(&mut self, id: ProcessId, update: impl FnOnce(&mut Tracked)) {
        if let Some(process) = self.processes.get_mut(&id.pid).filter(|p| p.id == id) {
            update(process);
        }
    }

    fn advance(&mut self, at: f64) -> Moment {
        let elapsed = if self.at > 0.0 {
            (at - self.at).max(0.0)
        } else {
            0.0
        };
        (self.at, self.now) = (at, self.now + elapsed);
        Moment {
            at,
            now: self.now,
            cpu_seconds: None,
            sensitivity: self.sensitivity,
        }
    }

    fn sample(&mut self, sample: Sample) -> Vec<Command> {
        let moment = self.advance(sample.at);
        self.daemon = sample.daemon;
        // First, since a fault or a kill is often a process's last act.
        for (fault, pid, count) in sample.faults {
            *self.faults.entry(fault).or_default() += count;
            if let Some(process) = (self.processes.values_mut()).find(|p| pid == Some(p.root_pid()))
            {
                *process.faults.entry(fault).or_default() += count;
            }
        }
        for process in self.processes.values_mut() {
            process.oom_killed |= sample.oom_victims.contains(&process.id.pid);
            let serial = process.calls.as_ref().map(|calls| calls.serial);
            if let Some(exit) = sample.exits.iter().find(|exit| Some(exit.serial) == serial) {
                process.exit = Some(exit.status);
                let failed = exit
                    .failed
                    .iter()
                    .map(|(&resource, &failed)| (resource, failed, 0));
                process.refusals.observe(failed, moment.now);
            }
        }

        let mut seen: BTreeMap<_, _> = sample
            .processes
            .into_iter()
            .map(|p| (p.id.pid, p))
            .collect();
        let is_over = |pid: &u32, known: &mut Tracked| match seen.get(pid) {
            Some(seen) => !known.lives_on_as(seen),
            None => !sample.unreadable.contains(pid),
        };
        let ended: Vec<_> = self.processes.extract_if(.., is_over).collect();
        for (pid, process) in ended {
            // A successor joins with the next sample, when discovery has caught up with it.
            seen.remove(&pid);
            self.end(process);
        }

        let mut commands = Vec::new();
        for seen in seen.into_values() {
            if seen.calls.is_some() || seen.program.is_some() {
                let process = self.admit(&seen);
                let was_late = process.late;
                process.observe(moment, seen, &mut commands);
                self.late_processes += u64::from(process.late && !was_late);
            }
        }
        self.judge();
        commands
    }

    fn end(&mut self, mut process: Tracked) {
        let (report, pattern) = ending::conclude(&mut process, self.at, self.now);
        if let Some(pattern) = pattern {
            self.workloads.died(&process, &report, pattern);
        }
        if process.exit.is_none() {
            self.execs.truncate(MOST_EXECS - 1);
            self.execs.push_front((process.id, process.observed_at));
        }
        self.ended.push(report);
    }

    fn admit(&mut self, seen: &ProcessSample) -> &mut Tracked {
        self.processes.entry(seen.id.pid).or_insert_with(|| {
            self.joined += 1;
            let mut process =
                Tracked::new(seen, self.joined, self.now, self.restored.take(seen.id));
            process.executed(
                self.execs
                    .iter()
                    .find(|(id, _)| *id == seen.id)
                    .map(|&(_, at)| at),
            );
            process
        })
    }

    fn judge(&mut self) {
        let claims = self
            .processes
            .iter()
            .flat_map(|(&pid, p)| p.footprint.claims(pid, self.at));
        let rooms = limits::rooms(&claims.collect::<Vec<_>>());
        for process in self.processes.values_mut() {
            self.workloads.follow(process, self.at, self.now);
            let (record, age) = (self.workloads.of(process), self.at - process.started_at);
            alarms::judge(process, &rooms, record, age, self.now);
            // Prometheus has no stacks, and no end to keep evidence for.
            if process.observed_at > 0.0 {
                process.keep_evidence(self.now);
            }
        }
    }

    fn worst_first(&self) -> Vec<&Tracked> {
        let mut ranked: Vec<_> = self.processes.values().collect();
        ranked.sort_by_cached_key(|process| process.rank());
        ranked
    }
}
