//! One process, from the first sight of it until its exit or exec.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::budget::{Target, Windows};
use super::footprint::Footprint;
use super::meter::{Meter, Moment};
use super::pool::{self, Finding};
use super::{Memory, blind_spots, diagnosis};
use crate::analysis::level::{Doubts, Extrapolation};
use crate::catalog::{Resource, Runtime};
use crate::collect::bpf::Record;
use crate::collect::discovery::{Mapped, User};
use crate::collect::procfs::{Host, ProcessDir};
use crate::model::{Fault, Forecast, LibraryStatus, Process, State, Workload};
use crate::text;

pub struct Tracked {
    pub pid: u32,
    /// Tells it from a successor with its pid, in the workers' answers.
    pub id: u64,
    pub start_ticks: u64,
    pub comm: String,
    workload: Workload,
    started_at: f64,
    observed_at: f64,
    /// The kernel's counts, once it has made a call.
    pub record: Option<Record>,
    /// Its libraries, once discovery has found them.
    user: Option<User>,
    /// Whether a runtime was mapped before it was probed. This stays true once it is unmapped.
    pub late: bool,
    pub meters: BTreeMap<Resource, Meter>,
    pub footprint: Footprint,
    pub scans: pool::Attempts,
    pub forecasts: Vec<Forecast>,
    pub faults: BTreeMap<Fault, u64>,
    pub oom_killed: bool,
}

impl Tracked {
    /// `memory` is what an earlier run of hipleak knew of it.
    pub fn new(id: u64, host: &Host, process: &ProcessDir, memory: Option<Memory>) -> Self {
        let start_ticks = process.stat().start_ticks;
        let (comm, pasts) = memory.map(|memory| (memory.comm, memory.resources)).unzip();
        Self {
            pid: process.pid(),
            id,
            start_ticks,
            comm: text::printable(
                comm.as_ref()
                    .map_or(&process.stat().comm[..], String::as_bytes),
            ),
            workload: host.workload(process),
            started_at: host.started_at(start_ticks),
            observed_at: 0.0,
            record: None,
            user: None,
            late: false,
            meters: pasts
                .into_iter()
                .flatten()
                .map(|(resource, past)| (resource, Meter::resume(resource, past)))
                .collect(),
            footprint: Footprint::default(),
            scans: pool::Attempts::default(),
            forecasts: Vec::new(),
            faults: BTreeMap::new(),
            oom_killed: false,
        }
    }

    /// Whether the process with its pid is still this one, running the same program.
    pub fn lives_on_as(
        &self,
        process: &ProcessDir,
        record: Option<&Record>,
        user: Option<&User>,
    ) -> bool {
        // The kernel's record is never out of date. Discovery can be, by a moment.
        let same_program = match (&self.record, &self.user) {
            (Some(known), _) => record.is_some_and(|record| record.serial == known.serial),
            (None, known) => {
                known.as_ref().map(|known| known.incarnation) == user.map(|user| user.incarnation)
            }
        };
        same_program && process.stat().start_ticks == self.start_ticks
    }

    /// Takes a sample. `elapsed` is the seconds since the last one.
    pub fn observe(
        &mut self,
        moment: Moment,
        elapsed: f64,
        record: Option<Record>,
        user: Option<&User>,
        windows: &BTreeMap<Target, Windows>,
    ) {
        (self.observed_at, self.record) = (moment.at, record);
        if let Some(user) = user {
            self.late |= user.libraries.iter().any(|mapped| mapped.late);
            self.user = Some(user.clone());
        }
        let windows: BTreeMap<Resource, &Windows> = windows
            .iter()
            .filter(|((content, _), _)| user.is_some_and(|user| user.maps(*content)))
            .map(|((_, family), windows)| (*family, windows))
            .collect();
        let touched = self
            .record
            .iter()
            .flat_map(|record| &record.counters)
            .filter(|(_, counter)| {
                counter.acquired | counter.released != 0 || counter.balance != 0
            });
        for &resource in touched.map(|(resource, _)| resource).chain(windows.keys()) {
            self.meters
                .entry(resource)
                .or_insert_with(|| Meter::new(resource));
        }

        let (serial, guessed) = self
            .record
            .as_ref()
            .map(|record| (record.serial, record.guessed))
            .unwrap_or_default();
        for (&resource, meter) in &mut self.meters {
            let counter = self
                .record
                .as_ref()
                .and_then(|record| record.counters.get(&resource).copied());
            let late = self
                .user
                .as_ref()
                .is_none_or(|user| user.of(resource.runtime()).any(|mapped| mapped.late));
            let extrapolation = windows.get(&resource.family()).map(|windows| {
                meter.paused_seconds += windows.paused.as_secs_f64();
                let rate = windows.rates.get(&(serial, resource)).unwrap_or(&0.0);
                Extrapolation {
                    gain: rate * elapsed,
                    memory: self.footprint.memory.value,
                }
            });
            if extrapolation.is_some() && resource == Resource::HsaSignal {
                self.scans.renew();
            }
            meter.level.update(
                counter.unwrap_or_default(),
                Doubts { late, guessed },
                extrapolation,
            );
            meter.observe(moment);
        }
    }

    /// Whether its signal pool may hold signals that the counter lacks.
    pub fn wants_scan(&self) -> bool {
        match self.meters.get(&Resource::HsaSignal) {
            Some(meter) => {
                self.user.is_some() && meter.level.is_incomplete() && !meter.level.is_throttled()
            }
            None => self.scans.are_untried() && self.has_unseen_past(),
        }
    }

    pub fn apply_scan(&mut self, finding: &Finding) {
        let level = self
            .meters
            .get(&Resource::HsaSignal)
            .map(|meter| &meter.level);
        let outdated =
            level.is_some_and(|level| level.counter.epoch != finding.epoch || level.is_throttled());
        // Probes that came a moment late most likely missed nothing, and their count is the better one.
        let was_paused = self
            .meters
            .get(&Resource::HsaSignal)
            .is_some_and(|meter| meter.paused_seconds > 0.0);
        if !outdated
            && (self.has_unseen_past() || was_paused || finding.missed > pool::RUNTIMES_OWN)
        {
            self.meters
                .entry(Resource::HsaSignal)
                .or_insert_with(|| Meter::new(Resource::HsaSignal))
                .correct(finding.missed);
        }
    }

    fn has_unseen_past(&self) -> bool {
        self.user
            .iter()
            .flat_map(|user| user.of(Runtime::Hsa))
            .any(|mapped| mapped.late && !mapped.witnessed)
    }

    pub fn libraries(&self) -> &[Mapped] {
        self.user.as_ref().map_or(&[], |user| &user.libraries)
    }

    /// Sorts the worst first. Beyond that the order is fixed, so that the exported set is steady.
    pub fn rank(&self) -> impl Ord + use<> {
        let time_left = self
            .forecasts
            .first()
            .map_or(u64::MAX, |forecast| forecast.seconds.to_bits());
        (
            Reverse(self.state()),
            time_left,
            self.meters.is_empty(),
            self.id,
        )
    }

    pub fn state(&self) -> State {
        self.meters
            .values()
            .map(Meter::state)
            .max()
            .unwrap_or_default()
    }

    pub fn describe(&self) -> Process {
        let footprint = self.footprint.describe();
        let memory_growth = footprint
            .memory
            .as_ref()
            .map_or(0.0, |memory| memory.growth_per_second);
        let mut process = Process {
            pid: self.pid,
            comm: self.comm.clone(),
            workload: self.workload.clone(),
            started_at: self.started_at,
            observed_at: self.observed_at,
            late: self.late,
            runtimes: self
                .libraries()
                .iter()
                .map(|mapped| mapped.facts.info.clone())
                .collect(),
            resources: self
                .meters
                .values()
                .map(|meter| meter.describe(memory_growth))
                .collect(),
            footprint,
            forecasts: self.forecasts.clone(),
            faults: self.faults.clone(),
            overhead_seconds: self.record.as_ref().map_or(0.0, Record::cost),
            blind_spots: blind_spots::of(self),
            ..Process::default()
        };
        let mapped = |runtime| self.user.iter().flat_map(move |user| user.of(runtime));
        diagnosis::conclude(&mut process, |runtime| {
            mapped(runtime).any(|mapped| mapped.facts.status == LibraryStatus::Attached)
        });
        process
    }
}
