//! One program, from the first sight of it until its exit or exec.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::checkpoint::Saved;
use super::ending::Evidence;
use super::footprint::Footprint;
use super::meter::{Meter, Moment};
use super::pages::PageSampling;
use super::refusals::Refusals;
use super::{blind_spots, scans, workloads};
use crate::analysis::diagnosis;
use crate::analysis::level::Doubts;
use crate::analysis::limits::Amount;
use crate::analysis::thresholds::{NEGLIGIBLE, SHORTEST, WARM_UP};
use crate::analysis::verdict::Pools;
use crate::catalog::{Release, Resource, Runtime};
use crate::model::observation::{
    Calls, Command, MappedLibrary, Pause, PauseCause, ProcessId, ProcessSample, Quantity, Scan,
    Scrape,
};
use crate::model::{
    ExitStatus, Fault, Forecast, LibraryStatus, Limit, Outlook, Process, State, Workload,
};

#[derive(Default)]
pub struct Tracked {
    pub id: ProcessId,
    /// Its place in the order of joining.
    pub number: u64,
    pub comm: String,
    /// `None` until it has been read.
    pub workload: Option<Workload>,
    pub workload_key: Option<String>,
    /// When the program started, in Unix seconds.
    pub started_at: f64,
    /// The same, if it took over from another that hipleak saw in this process.
    pub executed_at: Option<f64>,
    pub observed_at: f64,
    /// The kernel's counts, once it has made a call.
    pub calls: Option<Calls>,
    program: Option<u64>,
    pub libraries: Vec<MappedLibrary>,
    /// Whether a runtime was mapped before it was probed. This stays true once it is unmapped.
    pub late: bool,
    /// By family of resources.
    pub pauses: BTreeMap<Resource, Pause>,
    pub meters: BTreeMap<Resource, Meter>,
    pub footprint: Footprint,
    pub pages: PageSampling,
    pub scans: scans::Attempts,
    pub forecasts: Vec<Forecast>,
    pub faults: BTreeMap<Fault, u64>,
    /// The limit that it is paged for, and the one that it is warned of.
    pub critical: Option<Limit>,
    pub warning: Option<Limit>,
    /// The limit that it has reached and survived: after a rise, its allocations keep failing.
    pub run_out: Option<Limit>,
    pub refusals: Refusals,
    /// What it looked like at its worst of late.
    pub evidence: Option<Evidence>,
    evidence_at: f64,
    pub oom_killed: bool,
    pub exit: Option<ExitStatus>,
    pub earlier_deaths: u32,
    /// Since when on the tracker's clock it has not grown as its predecessor did.
    pub level_since: f64,
}

impl Tracked {
    /// `saved` is what an earlier run of hipleak knew of it.
    pub(super) fn new(seen: &ProcessSample, number: u64, now: f64, saved: Option<Saved>) -> Self {
        let mut process = Self {
            id: seen.id,
            number,
            comm: crate::text::printable(&seen.comm),
            level_since: now,
            started_at: seen.started_at,
            ..Self::default()
        };
        if let Some(saved) = saved {
            saved.restore(&mut process);
        }
        process
    }

    pub(super) fn name(&mut self, workload: Workload) {
        self.workload_key = Some(workloads::key(&self.comm, &workload));
        self.workload = Some(workload);
    }

    /// A report is filed under its pid and start, so each program needs a start of its own.
    pub(super) fn executed(&mut self, at: Option<f64>) {
        self.executed_at = at.or(self.executed_at);
        self.started_at = self.executed_at.unwrap_or(self.started_at);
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
        (self.observed_at, self.footprint.cpu_seconds) = (moment.at, Some(seen.cpu_seconds));
        (self.calls, self.program) = (seen.calls, seen.program.or(self.program));
        self.pauses.extend(seen.pauses);
        if let Some(libraries) = seen.libraries {
            self.late |= libraries.iter().any(|mapped| mapped.late);
            self.libraries = libraries;
        }
        if let Some(input) = seen.input_bytes {
            self.footprint.observe_input(input, seen.mapped_bytes);
        }
        let counts = self.calls.iter().flat_map(|calls| &calls.counts);
        self.refusals.observe(
            counts.map(|(&resource, count)| (resource, count.failed, count.acquired)),
            moment.now,
        );
        if let Some(memory) = seen.memory {
            self.footprint.observe(Quantity::Memory, moment.at, memory);
        }
        let cpu_seconds = Some(seen.cpu_seconds);
        self.count(Moment {
            cpu_seconds,
            ..moment
        });

        let id = self.id;
        commands.extend(seen.program.is_none().then_some(Command::FindLibraries(id)));
        commands.extend(self.workload.is_none().then_some(Command::ReadWorkload(id)));
        commands.extend(
            self.footprint
                .ask(moment.now)
                .then_some(Command::ReadUsage(id, self.may_be_downloading())),
        );
        if self.wants_scan() && self.scans.ask(moment.now) {
            commands.push(Command::ScanSignals(id));
        }
        commands.extend(
            self.wants_pages(moment.now)
                .then_some(Command::SamplePages(id)),
        );
        if let Some(Calls { serial, .. }) = self.calls {
            let summarize = |(&resource, meter): (_, &Meter)| {
                Command::Summarize(id, serial, resource, meter.counters())
            };
            commands.extend(self.meters.iter().map(summarize));
        }
    }

    fn count(&mut self, moment: Moment) {
        let none = Calls::default();
        let calls = self.calls.as_ref().unwrap_or(&none);
        let touched = (calls.counts.iter())
            .filter(|(_, count)| count.acquired | count.released != 0 || count.balance != 0);
        for &resource in touched.map(|(resource, _)| resource) {
            meter_of(&mut self.meters, resource);
        }
        let pools = self.pools(self.libraries.iter().map(|mapped| mapped.info.release()));
        for (&resource, meter) in &mut self.meters {
            let is_late =
                |mapped: &MappedLibrary| mapped.late && mapped.info.runtime == resource.runtime();
            let doubts = Doubts {
                late: calls.late || self.program.is_none() || self.libraries.iter().any(is_late),
                guessed: calls.guessed,
            };
            let (before, pause) = (meter.level.pause, self.pauses.get(&resource.family()));
            let count = calls.counts.get(&resource).copied().unwrap_or_default();
            if meter.count(count, doubts, pause.copied()) {
                meter.set_context(Some(count.released as f64), &pools);
                meter.observe(moment);
            }
            if resource == Resource::HsaSignal && meter.level.pause != before {
                self.scans.renew();
            }
        }
    }

    fn pools(&self, runtimes: impl Iterator<Item = (Runtime, Option<Release>)>) -> Pools {
        let streams = self.meters.get(&Resource::HipStream);
        let streams = streams.map_or(0, Meter::latest_objects);
        Pools::new(runtimes, streams, &self.footprint.machine)
    }

    pub(super) fn observe_scrape(&mut self, moment: Moment, scrape: Scrape) {
        let (cpu_seconds, pools) = (scrape.cpu_seconds, self.pools(scrape.runtimes.into_iter()));
        for (resource, unit, level) in scrape.levels {
            let meter = meter_of(&mut self.meters, resource);
            meter.set_context(scrape.released.get(&resource).copied(), &pools);
            meter.observe_level(
                unit,
                level,
                Moment {
                    cpu_seconds,
                    ..moment
                },
            );
        }
        if let Some(input) = scrape.input_bytes {
            self.footprint.observe_input(input, None);
        }
        self.footprint.cpu_seconds = cpu_seconds;
        self.footprint.settle(scrape.usage, moment.now, 1);
    }

    fn wants_pages(&mut self, now: f64) -> bool {
        let memory = self.footprint.value(Quantity::Memory).unwrap_or(0);
        let explained = self.meters.values().map(Meter::memory_per_second).sum();
        self.pages.ask(
            now,
            memory,
            self.footprint.growth(Quantity::Memory),
            explained,
        )
    }

    /// Whether what it receives could be a model. Later in its life, that is more likely requests.
    fn may_be_downloading(&self) -> bool {
        let rises =
            |(it, amount): (&Quantity, &Amount)| it.is_in_bytes() && amount.any_rise().is_some();
        self.observed_at - self.started_at <= WARM_UP && self.footprint.amounts.iter().any(rises)
    }

    /// Whether its signal pool may hold signals that the counter lacks.
    fn wants_scan(&self) -> bool {
        match self.meters.get(&Resource::HsaSignal) {
            Some(Meter { level, .. }) if level.pause.ongoing => {
                level.pause.cause != PauseCause::Debugger
            }
            Some(meter) => self.program.is_some() && meter.level.is_incomplete(),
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
            || meter.is_some_and(|m| m.level.counter.epoch != scan.epoch);
        let pause = meter.map(|meter| meter.level.pause).unwrap_or_default();
        if outdated || (pause.ongoing && pause.cause == PauseCause::Debugger) {
            return;
        }
        if let Some(meter) = (self.meters.get_mut(&Resource::HsaSignal)).filter(|_| pause.ongoing) {
            return meter.measure(scan.live as f64);
        }
        // Probes that came a moment late most likely missed nothing, and their count is the better one.
        if self.has_unseen_past() || pause.seconds > 0.0 || scan.missed > scans::RUNTIMES_OWN {
            meter_of(&mut self.meters, Resource::HsaSignal).correct(scan.missed);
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
            self.critical.is_none(),
            Reverse(self.state()),
            time_left,
            self.meters.is_empty(),
            self.number,
        )
    }

    pub fn state(&self) -> State {
        let states = self.meters.values().map(Meter::state);
        states.max().unwrap_or_default()
    }

    pub fn is_leaking(&self) -> bool {
        self.state() == State::Leaking
    }

    /// Whether a count is rising, or an amount by more than noise.
    pub fn grows(&self) -> bool {
        let has_risen = |it: &Amount| {
            it.any_rise()
                .is_some_and(|rise| rise.gain >= NEGLIGIBLE * it.value as f64)
        };
        self.state() != State::Stable
            || !self.forecasts.is_empty()
            || self.footprint.amounts.values().any(has_risen)
    }

    /// Keeps what it looks like now, unless it was worse a moment ago.
    pub(super) fn keep_evidence(&mut self, now: f64) {
        self.evidence.take_if(|evidence| !evidence.is_valid(now));
        let every = (NEGLIGIBLE * (self.observed_at - self.started_at)).min(SHORTEST);
        if self.critical.is_some() || (self.grows() && now >= self.evidence_at + every) {
            let newer = Evidence::of(self, now);
            self.evidence = Some(match self.evidence.take() {
                Some(earlier) => earlier.or_newer(newer),
                None => newer,
            });
            self.evidence_at = now;
        }
    }

    pub(super) fn describe(&self) -> Process {
        let memory_growth = self.footprint.growth(Quantity::Memory);
        let memory_growth = memory_growth.map_or(0.0, |it| it.per_second);
        let (libraries, meters) = (|| self.libraries.iter(), self.meters.values());
        // Scans stand in for the count of signals.
        let is_paused = |runtime| {
            let mut families = self.pauses.iter().filter(|(_, pause)| pause.ongoing);
            families.any(|(&it, _)| it.runtime() == runtime && it != Resource::HsaSignal)
        };
        let counted = libraries()
            .filter(|it| it.status == LibraryStatus::Attached && !is_paused(it.info.runtime));
        let mut process = Process {
            pid: self.id.pid,
            comm: self.comm.clone(),
            workload: self.workload.clone().unwrap_or_default(),
            started_at: self.started_at,
            observed_at: self.observed_at,
            late: self.late,
            runtimes: libraries().map(|mapped| mapped.info.clone()).collect(),
            counted: counted.map(|mapped| mapped.info.runtime).collect(),
            resources: meters.map(|it| it.describe(memory_growth)).collect(),
            footprint: self.footprint.describe(),
            forecasts: self.forecasts.clone(),
            headroom: self.footprint.headroom_by_limit(),
            critical: self.critical,
            warning: self.warning,
            outlook: Some(match self.critical {
                Some(_) => Outlook::LimitInSight,
                None => self.footprint.outlook(),
            }),
            input_bytes: self.footprint.input_bytes(),
            failed_allocations: self.refusals.total(),
            earlier_deaths: self.earlier_deaths,
            machine: self.footprint.machine.clone(),
            cpu_seconds: self.footprint.cpu_seconds.unwrap_or(0.0),
            faults: self.faults.clone(),
            overhead_seconds: self.calls.as_ref().map_or(0.0, |calls| calls.cost_seconds),
            blind_spots: blind_spots::of(self),
            ..Process::default()
        };
        process.overhead_seconds += self.pages.cost_seconds();
        if let Some(memory) = &mut process.footprint.memory {
            memory.sites = self.pages.sites();
        }
        diagnosis::conclude(&mut process);
        process
    }
}

fn meter_of(meters: &mut BTreeMap<Resource, Meter>, resource: Resource) -> &mut Meter {
    (meters.entry(resource)).or_insert_with(|| Meter::new(resource))
}
