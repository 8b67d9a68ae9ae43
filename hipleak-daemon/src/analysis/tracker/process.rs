//! One program, from the first sight of it until its exit or exec.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::checkpoint::Saved;
use super::footprint::Footprint;
use super::meter::{Meter, Moment};
use super::{blind_spots, scans};
use crate::analysis::diagnosis;
use crate::analysis::level::{Doubts, Extrapolation};
use crate::catalog::{Resource, Runtime};
use crate::model::observation::{
    Calls, Command, MappedLibrary, Pause, ProcessId, ProcessSample, Quantity, Scan, Scrape,
};
use crate::model::{Fault, Forecast, LibraryStatus, Process, State, Workload};
use crate::text;

#[derive(Default)]
pub struct Tracked {
    pub id: ProcessId,
    /// Its place in the order of joining.
    pub number: u64,
    pub comm: String,
    /// `None` until it has been read.
    pub workload: Option<Workload>,
    pub started_at: f64,
    observed_at: f64,
    cpu_seconds: f64,
    /// The kernel's counts, once it has made a call.
    pub calls: Option<Calls>,
    program: Option<u64>,
    pub libraries: Vec<MappedLibrary>,
    /// Whether a runtime was mapped before it was probed. This stays true once it is unmapped.
    pub late: bool,
    pub meters: BTreeMap<Resource, Meter>,
    pub footprint: Footprint,
    pub scans: scans::Attempts,
    pub forecasts: Vec<Forecast>,
    pub faults: BTreeMap<Fault, u64>,
    pub oom_killed: bool,
}

impl Tracked {
    /// `saved` is what an earlier run of hipleak knew of it.
    pub(super) fn new(seen: &ProcessSample, number: u64, saved: Option<Saved>) -> Self {
        let mut process = Self {
            id: seen.id,
            number,
            comm: seen.comm.clone(),
            started_at: seen.started_at,
            ..Self::default()
        };
        if let Some(saved) = saved {
            saved.restore(&mut process);
        }
        process.comm = text::printable(&process.comm);
        process
    }

    /// Whether the process with its pid is still this one, running the same program.
    pub(super) fn lives_on_as(&self, seen: &ProcessSample) -> bool {
        // The kernel's counts are never out of date. Discovery can be, by a moment.
        let same_program = match &self.calls {
            Some(known) => seen.calls.as_ref().map(|calls| calls.serial) == Some(known.serial),
            None => self.program == seen.program,
        };
        same_program && seen.id == self.id
    }

    pub(super) fn root_pid(&self) -> u32 {
        self.calls
            .as_ref()
            .map_or(self.id.pid, |calls| calls.root_pid)
    }

    pub(super) fn observe(
        &mut self,
        moment: Moment,
        seen: ProcessSample,
        commands: &mut Vec<Command>,
    ) {
        (self.observed_at, self.cpu_seconds) = (moment.at, seen.cpu_seconds);
        (self.calls, self.program) = (seen.calls, seen.program.or(self.program));
        if let Some(libraries) = seen.libraries {
            self.late |= libraries.iter().any(|mapped| mapped.late);
            self.libraries = libraries;
        }
        if let Some(memory) = seen.memory {
            self.footprint.observe(Quantity::Memory, moment.at, memory);
        }
        let cpu_seconds = Some(seen.cpu_seconds);
        self.count(
            Moment {
                cpu_seconds,
                ..moment
            },
            &seen.pauses,
        );

        let id = self.id;
        commands.extend(seen.program.is_none().then_some(Command::FindLibraries(id)));
        commands.extend(self.workload.is_none().then_some(Command::ReadWorkload(id)));
        commands.extend(
            self.footprint
                .ask(moment.now)
                .then_some(Command::ReadUsage(id)),
        );
        if self.wants_scan() && self.scans.ask(moment.now) {
            commands.push(Command::ScanSignals(id));
        }
        if let Some(Calls { serial, .. }) = self.calls {
            let summarize = |(&resource, meter): (_, &Meter)| {
                Command::Summarize(id, serial, resource, meter.counters())
            };
            commands.extend(self.meters.iter().map(summarize));
        }
    }

    fn count(&mut self, moment: Moment, pauses: &BTreeMap<Resource, Pause>) {
        let none = Calls::default();
        let calls = self.calls.as_ref().unwrap_or(&none);
        let touched = (calls.counts.iter())
            .filter(|(_, count)| count.acquired | count.released != 0 || count.balance != 0);
        for &resource in touched.map(|(resource, _)| resource).chain(pauses.keys()) {
            self.meters
                .entry(resource)
                .or_insert_with(|| Meter::new(resource));
        }
        for (&resource, meter) in &mut self.meters {
            let is_late =
                |mapped: &MappedLibrary| mapped.late && mapped.info.runtime == resource.runtime();
            let doubts = Doubts {
                late: self.program.is_none() || self.libraries.iter().any(is_late),
                guessed: calls.guessed,
            };
            let extrapolation = pauses.get(&resource).map(|pause| {
                meter.paused_seconds += pause.seconds;
                Extrapolation {
                    gain: pause.rate * moment.elapsed,
                    memory: self.footprint.amount(Quantity::Memory),
                }
            });
            if extrapolation.is_some() && resource == Resource::HsaSignal {
                self.scans.renew();
            }
            let count = calls.counts.get(&resource).copied().unwrap_or_default();
            meter.level.update(count, doubts, extrapolation);
            meter.observe(moment);
        }
    }

    pub(super) fn observe_scrape(&mut self, moment: Moment, scrape: Scrape) {
        let cpu_seconds = scrape.cpu_seconds;
        for (resource, unit, level) in scrape.levels {
            let meter = self
                .meters
                .entry(resource)
                .or_insert_with(|| Meter::new(resource));
            meter.observe_level(
                unit,
                level,
                Moment {
                    cpu_seconds,
                    ..moment
                },
            );
        }
        self.footprint.settle(scrape.usage, moment.now, 1);
    }

    /// Whether its signal pool may hold signals that the counter lacks.
    fn wants_scan(&self) -> bool {
        match self.meters.get(&Resource::HsaSignal) {
            Some(meter) => {
                self.program.is_some() && meter.level.is_incomplete() && !meter.level.is_throttled()
            }
            None => self.scans.are_untried() && self.has_unseen_past(),
        }
    }

    pub(super) fn settle_scan(&mut self, outcome: Result<Scan, String>, now: f64) {
        let Some(scan) = self.scans.settle(outcome, now) else {
            return;
        };
        let meter = self.meters.get(&Resource::HsaSignal);
        let outdated = self
            .calls
            .as_ref()
            .is_some_and(|calls| ![0, calls.serial].contains(&scan.serial))
            || meter.is_some_and(|m| m.level.counter.epoch != scan.epoch || m.level.is_throttled());
        let was_paused = meter.is_some_and(|meter| meter.paused_seconds > 0.0);
        // Probes that came a moment late most likely missed nothing, and their count is the better one.
        if !outdated && (self.has_unseen_past() || was_paused || scan.missed > scans::RUNTIMES_OWN)
        {
            self.meters
                .entry(Resource::HsaSignal)
                .or_insert_with(|| Meter::new(Resource::HsaSignal))
                .correct(scan.missed);
        }
    }

    fn has_unseen_past(&self) -> bool {
        (self.libraries.iter())
            .any(|mapped| mapped.info.runtime == Runtime::Hsa && mapped.late && !mapped.witnessed)
    }

    /// Sorts the worst first. Beyond that the order is fixed, so that the exported set is steady.
    pub(super) fn rank(&self) -> impl Ord + use<> {
        let time_left = self
            .forecasts
            .first()
            .map_or(u64::MAX, |next| next.seconds.to_bits());
        (
            Reverse(self.state()),
            time_left,
            self.meters.is_empty(),
            self.number,
        )
    }

    pub fn state(&self) -> State {
        self.meters
            .values()
            .map(Meter::state)
            .max()
            .unwrap_or_default()
    }

    /// Whether a count or its memory is rising.
    pub fn grows(&self) -> bool {
        self.state() != State::Stable || !self.forecasts.is_empty()
    }

    pub(super) fn describe(&self) -> Process {
        let memory_growth = self.footprint.growth(Quantity::Memory).per_second;
        let libraries = || self.libraries.iter();
        let counted = libraries().filter(|mapped| mapped.status == LibraryStatus::Attached);
        let mut process = Process {
            pid: self.id.pid,
            comm: self.comm.clone(),
            workload: self.workload.clone().unwrap_or_default(),
            started_at: self.started_at,
            observed_at: self.observed_at,
            late: self.late,
            runtimes: libraries().map(|mapped| mapped.info.clone()).collect(),
            counted: counted.map(|mapped| mapped.info.runtime).collect(),
            resources: self
                .meters
                .values()
                .map(|meter| meter.describe(memory_growth))
                .collect(),
            footprint: self.footprint.describe(),
            forecasts: self.forecasts.clone(),
            headroom: self.footprint.nearest_headroom(),
            machine: self.footprint.machine.clone(),
            cpu_seconds: self.cpu_seconds,
            faults: self.faults.clone(),
            overhead_seconds: self.calls.as_ref().map_or(0.0, |calls| calls.cost_seconds),
            blind_spots: blind_spots::of(self),
            ..Process::default()
        };
        diagnosis::conclude(&mut process);
        process
    }
}
