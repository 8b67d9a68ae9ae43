//! One process of a run, from its first counted call.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Options;
use super::series::{Bounds, Judgement, Recording};
use crate::analysis::diagnosis;
use crate::analysis::thresholds::{FEW_BYTES, GATE, IDLE_LOAD, MATERIAL, NEGLIGIBLE, SHORTEST_RUN};
use crate::analysis::verdict::Pools;
use crate::catalog::Resource;
use crate::model::{
    Check, FailOn, Finding, Footprint, Gauge, Process, ResourceUse, Run, RuntimeInfo, State, Unit,
    Verdict,
};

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
        // Teardown destroys the evidence of a leak.
        if level as f64 >= (1.0 - NEGLIGIBLE) * self.peak as f64 {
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
            warning: None,
            outlook: None,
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
        if seconds >= SHORTEST_RUN {
            let bounds = Bounds {
                has_teardown: !options.attached || process.ended.is_some(),
                ..Bounds::default()
            };
            let mut smallest_leak = GATE.objects / ((1.0 - MATERIAL) * seconds);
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
            run.smallest_leak_per_second = (calls || load >= IDLE_LOAD).then_some(smallest_leak);
            run.load = Some(load);
        } else {
            for used in &mut process.resources {
                (used.state, used.growth_per_second) = (State::Stable, 0.0);
                (used.bytes_growth_per_second, used.rise, used.bytes_rise) = (None, None, None);
                used.reason = Finding::Typed(Verdict::ShortRun);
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

        let objects = (series.objects.recording).judge(Unit::Objects, Bounds { pool, ..bounds });
        let bytes = (series.bytes.as_ref())
            .map(|level| (level.recording.judge(Unit::Bytes, bounds), level));
        let (worse, level) = match &bytes {
            Some((bytes, level)) if bytes.state > objects.state => (bytes, *level),
            _ => (&objects, &series.objects),
        };
        let check = check(used.resource.name(), worse, series.acquired.late_rate());
        if check.state != State::Stable {
            used.clone_from(&level.near_peak);
        }
        (used.state, used.reason) = (check.state, check.reason.clone());
        let rise = |judged: &Judgement| judged.growth.map(|growth| growth.describe());
        (used.rise, used.growth_per_second) = (rise(&objects), rate(&objects));
        used.bytes_rise = bytes.as_ref().and_then(|(bytes, _)| rise(bytes));
        used.bytes_growth_per_second = bytes.map(|(bytes, _)| rate(&bytes));
        Some((check, objects.resolution))
    }

    fn judge_footprint(&self, bounds: Bounds) -> impl Iterator<Item = Check> {
        let parts = PARTS.into_iter().zip(&self.footprint);
        parts.filter_map(move |((name, _, unit, _), series)| {
            let least = if unit == Unit::Bytes {
                FEW_BYTES
            } else {
                GATE.objects
            };
            let judged = series.as_ref()?.judge(unit, Bounds { least, ..bounds });
            Some(check(name, &judged, 0.0))
        })
    }
}

fn rate(judged: &Judgement) -> f64 {
    judged.growth.map_or(0.0, |growth| growth.per_second)
}

fn check(name: &str, judged: &Judgement, acquired_per_second: f64) -> Check {
    Check {
        name: name.to_owned(),
        state: judged.state,
        reason: Finding::Typed(judged.verdict),
        unit: judged.unit,
        growth_per_second: rate(judged),
        smallest_leak_per_second: judged.resolution,
        acquired_per_second,
        seconds_needed: judged.seconds_needed,
    }
}
