//! One process of a run, from its first counted call.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Options, is_long_enough};
use crate::analysis::diagnosis;
use crate::analysis::verdict::gate::{Bounds, Finding, LEAST_GAIN, Recording, WARM_UP};
use crate::analysis::verdict::{LEAST_LOAD, Pools};
use crate::catalog::Resource;
use crate::model::{
    Check, FailOn, Footprint, Gauge, Process, ResourceUse, Run, RuntimeInfo, State, Unit,
};

/// A leak's evidence is from the last sample with this much of the peak, since teardown destroys it.
const NEAR_PEAK: f64 = 0.95;
/// Any heap gains a few pages as it settles.
const LEAST_BYTES: f64 = 1024.0 * 1024.0;

type Part = (&'static str, FailOn, Unit, fn(&Footprint) -> &Option<Gauge>);
const PARTS: [Part; 5] = [
    ("descriptors", FailOn::Descriptors, Unit::Objects, |all| {
        &all.descriptors
    }),
    ("mappings", FailOn::Mappings, Unit::Objects, |all| {
        &all.mappings
    }),
    ("vram", FailOn::DriverMemory, Unit::Bytes, |all| &all.vram),
    ("gtt", FailOn::DriverMemory, Unit::Bytes, |all| &all.gtt),
    ("heap", FailOn::Heap, Unit::Bytes, |all| &all.memory),
];

#[derive(Default)]
pub struct Followed {
    pub latest: Process,
    first: f64,
    last: f64,
    /// The times of its samples, so that a resource that it uses later can start from zero.
    blank: Recording,
    cpu_seconds: Recording,
    resources: BTreeMap<Resource, Series>,
    /// In the order of [`PARTS`], where the options ask for them.
    footprint: [Option<Recording>; PARTS.len()],
}

struct Series {
    acquired: Recording,
    objects: Level,
    bytes: Option<Level>,
}

struct Level {
    recording: Recording,
    peak: u64,
    near_peak: ResourceUse,
}

impl Level {
    fn push(&mut self, now: f64, level: u64, used: &ResourceUse) {
        self.recording.push(now, level as f64);
        self.peak = self.peak.max(level);
        if level as f64 >= NEAR_PEAK * self.peak as f64 {
            self.near_peak.clone_from(used);
        }
    }
}

impl Followed {
    pub fn new(now: f64) -> Self {
        Self {
            first: now,
            ..Self::default()
        }
    }

    pub fn record(&mut self, now: f64, process: &Process, options: &Options) {
        for used in &process.resources {
            let level = || Level {
                recording: self.blank.clone(),
                peak: 0,
                near_peak: used.clone(),
            };
            let series = self
                .resources
                .entry(used.resource)
                .or_insert_with(|| Series {
                    acquired: self.blank.clone(),
                    objects: level(),
                    bytes: used.outstanding_bytes.map(|_| level()),
                });
            series.acquired.push(now, used.acquired as f64);
            series.objects.push(now, used.outstanding, used);
            if let Some((level, bytes)) = series.bytes.as_mut().zip(used.outstanding_bytes) {
                level.push(now, bytes, used);
            }
        }
        for ((_, option, _, gauge), series) in PARTS.into_iter().zip(&mut self.footprint) {
            let is_asked = [option, FailOn::All]
                .iter()
                .any(|o| options.fail_on.contains(o));
            if let Some(gauge) = gauge(&process.footprint).as_ref().filter(|_| is_asked) {
                series.get_or_insert_default().push(now, gauge.value as f64);
            }
        }
        self.blank.push(now, 0.0);
        self.cpu_seconds.push(now, process.cpu_seconds);
        self.last = now;
        self.latest.clone_from(process);
    }

    /// The process's evidence, with the gate's verdicts in place of the daemon's.
    pub fn judge(&self, options: &Options) -> Process {
        let seconds = self.last - self.first;
        let mut process = Process {
            forecasts: Vec::new(),
            critical: None,
            ..self.latest.clone()
        };
        let calls = process
            .resources
            .iter()
            .map(|used| used.acquired + used.released);
        let mut run = Run {
            seconds,
            calls: calls.sum(),
            ..Run::default()
        };
        if is_long_enough(seconds) {
            let bounds = Bounds {
                has_teardown: !options.attached || process.ended.is_some(),
                ..Bounds::default()
            };
            let mut smallest_leak = LEAST_GAIN / ((1.0 - WARM_UP) * seconds);
            for used in &mut process.resources {
                if let Some((check, resolution)) = self.judge_resource(used, bounds) {
                    run.checks.push(check);
                    smallest_leak = smallest_leak.max(resolution);
                }
            }
            run.checks.extend(self.judge_footprint(bounds));
            run.checks.sort_by_key(|check| Reverse(check.state));
            let load = self.cpu_seconds.late_rate();
            let calls = run
                .checks
                .iter()
                .any(|check| check.acquired_per_second > 0.0);
            run.smallest_leak_per_second = (calls || load >= LEAST_LOAD).then_some(smallest_leak);
            run.load = Some(load);
        } else {
            for used in &mut process.resources {
                (used.state, used.growth_per_second) = (State::Stable, 0.0);
                used.bytes_growth_per_second = None;
                "The run was too short to judge.".clone_into(&mut used.reason);
            }
        }
        diagnosis::conclude(&mut process);
        process.run = Some(run.into());
        process
    }

    /// Puts the verdict into `used`. Also returns the resolution in objects.
    fn judge_resource(&self, used: &mut ResourceUse, bounds: Bounds) -> Option<(Check, f64)> {
        let series = self.resources.get(&used.resource)?;
        let streams = self.resources.get(&Resource::HipStream);
        let streams = streams.map_or(0, |streams| streams.objects.peak);
        let pools = Pools::new(
            self.latest.runtimes.iter().map(RuntimeInfo::release),
            streams,
            &self.latest.machine,
        );
        let pool = pools.size(used.resource, &series.objects.near_peak.sites);

        let objects = (series.objects.recording).examine(Unit::Objects, Bounds { pool, ..bounds });
        let bytes = (series.bytes.as_ref())
            .map(|level| (level.recording.examine(Unit::Bytes, bounds), level));
        let (worse, level) = match &bytes {
            Some((bytes, level)) if bytes.verdict.state > objects.verdict.state => (bytes, *level),
            _ => (&objects, &series.objects),
        };
        let check = check(used.resource.name(), worse, series.acquired.late_rate());
        if check.state != State::Stable {
            used.clone_from(&level.near_peak);
        }
        (used.state, used.reason) = (check.state, check.reason.clone());
        used.growth_per_second = objects.verdict.growth_per_second;
        used.bytes_growth_per_second = bytes.map(|(bytes, _)| bytes.verdict.growth_per_second);
        Some((check, objects.resolution))
    }

    fn judge_footprint(&self, bounds: Bounds) -> impl Iterator<Item = Check> {
        let parts = PARTS.into_iter().zip(&self.footprint);
        parts.filter_map(move |((name, _, unit, _), series)| {
            let least = if unit == Unit::Bytes {
                LEAST_BYTES
            } else {
                LEAST_GAIN
            };
            let finding = series.as_ref()?.examine(unit, Bounds { least, ..bounds });
            Some(check(name, &finding, 0.0))
        })
    }
}

fn check(name: &str, finding: &Finding, acquired_per_second: f64) -> Check {
    Check {
        name: name.to_owned(),
        state: finding.verdict.state,
        reason: finding.verdict.reason.clone(),
        unit: finding.unit,
        growth_per_second: finding.verdict.growth_per_second,
        smallest_leak_per_second: finding.resolution,
        acquired_per_second,
        seconds_needed: finding.seconds_needed,
    }
}
