//! The tracked processes: who joins, who has ended, and a sample of each.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use hipleak_common::Tally;

use super::budget::{Target, Windows};
use super::meter::Moment;
use super::sampler::Sampler;
use super::tracked::Tracked;
use super::{Memories, Options, Selection, footprint, forecast, pool};
use crate::analysis::verdict::Sensitivity;
use crate::collect::bpf::{Record, Tables};
use crate::collect::discovery::{Coverage, Discovery};
use crate::collect::procfs::{Host, ProcessDir};
use crate::model::{Ending, Process};

pub struct Roster {
    pub processes: BTreeMap<u32, Tracked>,
    pub late_processes: u64,
    host: Host,
    tables: Arc<Tables>,
    selection: Selection,
    ancestor: Option<u32>,
    sensitivity: Sensitivity,
    scanner: pool::Scanner,
    reader: footprint::Reader,
    memories: Memories,
    joined: u64,
    sampled_at: Instant,
}

impl Roster {
    pub fn start(options: &Options, host: Host, tables: Arc<Tables>) -> Result<Self> {
        Ok(Self {
            processes: BTreeMap::new(),
            late_processes: 0,
            selection: options.selection.clone(),
            ancestor: options.discovery.ancestor,
            sensitivity: options.sensitivity,
            scanner: pool::start(host.clone(), Arc::clone(&tables))?,
            reader: footprint::start(host.clone())?,
            memories: Memories::default(),
            joined: 0,
            sampled_at: Instant::now(),
            host,
            tables,
        })
    }

    pub fn recall(&mut self, memories: Memories) {
        self.memories = memories.of_the_living(&self.host);
    }

    pub fn recalls(&self, pid: u32) -> bool {
        self.memories.include(pid)
    }

    pub fn memories(&self) -> Memories {
        Memories::of(&self.host, self.worst_first())
    }

    pub fn worst_first(&self) -> Vec<&Tracked> {
        let mut ranked: Vec<_> = self.processes.values().collect();
        ranked.sort_by_cached_key(|process| process.rank());
        ranked
    }

    /// Samples every process that maps a runtime or has called one. Returns those that have ended.
    pub fn sample(
        &mut self,
        at: f64,
        coverage: &Coverage,
        windows: &BTreeMap<Target, Windows>,
        discovery: &Discovery,
        sampler: &mut Sampler,
    ) -> Vec<Process> {
        self.take_answers();
        let elapsed = std::mem::replace(&mut self.sampled_at, Instant::now())
            .elapsed()
            .as_secs_f64();
        let newest_serial = self.tables.tally(Tally::Serial);
        let mut records: BTreeMap<u32, Record> = self
            .tables
            .records()
            .into_iter()
            .map(|record| (record.pid, record))
            .collect();
        let pids: BTreeSet<u32> = self
            .processes
            .keys()
            .chain(records.keys())
            .chain(coverage.users.keys())
            .copied()
            .collect();

        let (mut ended, mut ignored) = (Vec::new(), HashSet::new());
        for pid in pids {
            let (record, user) = (records.remove(&pid), coverage.users.get(&pid));
            let process = match self.host.process(pid) {
                Err(error) if error.kind() != ErrorKind::NotFound => continue,
                process => process.ok(),
            };
            let user = user.filter(|user| {
                process
                    .as_ref()
                    .is_some_and(|process| process.stat().start_ticks == user.start_ticks)
            });
            let is_over = |known: &Tracked| {
                process
                    .as_ref()
                    .is_none_or(|process| !known.lives_on_as(process, record.as_ref(), user))
            };
            if self.processes.get(&pid).is_some_and(is_over) {
                // A successor joins with the next sample, when discovery has caught up with it.
                ended.extend(self.processes.remove(&pid));
                continue;
            }
            let Some(process) = process.filter(|_| record.is_some() || user.is_some()) else {
                continue;
            };
            if !self.processes.contains_key(&pid) && !self.admit(&process) {
                ignored.extend(record.map(|record| record.serial));
                continue;
            }
            if user.is_none() {
                discovery.survey(pid);
            }
            let Some(tracked) = self.processes.get_mut(&pid) else {
                continue;
            };
            let (job, was_late) = ((pid, tracked.id), tracked.late);
            tracked
                .footprint
                .observe(at, &process, || self.reader.ask(job));
            let moment = Moment {
                at,
                cpu_seconds: process.stat().cpu_seconds,
                sensitivity: self.sensitivity,
            };
            tracked.observe(moment, elapsed, record, user, windows);
            if tracked.wants_scan() {
                tracked.scans.make(|| self.scanner.ask(job));
            }
            self.late_processes += u64::from(tracked.late && !was_late);
        }

        self.review_samples(sampler, newest_serial, ignored);
        self.forecast();
        self.bury(ended, at)
    }

    fn admit(&mut self, process: &ProcessDir) -> bool {
        let admitted = self.selection.admits(process)
            && self
                .ancestor
                .is_none_or(|ancestor| self.host.descends_from(process, ancestor));
        if admitted {
            self.joined += 1;
            self.processes.insert(
                process.pid(),
                Tracked::new(
                    self.joined,
                    &self.host,
                    process,
                    self.memories.take(process),
                ),
            );
        }
        admitted
    }

    fn take_answers(&mut self) {
        let count = u32::try_from(self.processes.len()).unwrap_or(u32::MAX);
        for (pid, id, reading) in self.reader.answers() {
            if let Some(process) = self
                .processes
                .get_mut(&pid)
                .filter(|process| process.id == id)
            {
                process.footprint.settle(reading, count);
            }
        }
        for (pid, id, outcome) in self.scanner.answers() {
            if let Some(process) = self
                .processes
                .get_mut(&pid)
                .filter(|process| process.id == id)
                && let Some(finding) = process.scans.settle(outcome)
            {
                process.apply_scan(&finding);
            }
        }
    }

    /// Processes with a serial above `newest_serial` began too late for this sample.
    fn review_samples(&mut self, sampler: &mut Sampler, newest_serial: u64, ignored: HashSet<u32>) {
        let mut live = HashSet::new();
        for process in self.processes.values_mut() {
            let Some(record) = &process.record else {
                continue;
            };
            live.insert(record.serial);
            for (&resource, meter) in &mut process.meters {
                meter.summary = sampler.review(record.serial, resource, meter.truth());
            }
        }
        sampler.retain(
            |serial| live.contains(&serial) || u64::from(serial) > newest_serial,
            ignored,
        );
    }

    fn forecast(&mut self) {
        let mut forecasts = forecast::of_all(
            &self.host,
            self.processes
                .iter()
                .map(|(&pid, process)| (pid, &process.footprint)),
        );
        for (pid, process) in &mut self.processes {
            process.forecasts = forecasts.remove(pid).unwrap_or_default();
        }
    }

    /// The kernel names a victim before it ends, so asking last misses none.
    fn bury(&mut self, mut ended: Vec<Tracked>, at: f64) -> Vec<Process> {
        let victims = self.tables.take_oom_victims();
        for process in self.processes.values_mut().chain(&mut ended) {
            process.oom_killed |= victims.contains(&process.pid);
        }
        let last_word = |process: &Tracked| Process {
            ended: Some(Ending {
                at,
                oom_killed: process.oom_killed,
            }),
            ..process.describe()
        };
        ended.iter().map(last_word).collect()
    }
}
