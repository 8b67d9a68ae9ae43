//! One process of a run, from its first counted call.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::analysis::diagnosis;
use crate::analysis::verdict::Unit;
use crate::analysis::verdict::gate::{Recording, SHORTEST_RUN};
use crate::catalog::Resource;
use crate::model::{Process, ResourceUse, State};

/// A leak's evidence is from the last sample with this much of the peak, since teardown destroys it.
const NEAR_PEAK: f64 = 0.95;

pub struct Run {
    pub latest: Process,
    first: Duration,
    last: Duration,
    /// The times of its samples, so that a resource that it uses later can start from zero.
    blank: Recording,
    series: BTreeMap<(Resource, Measure), Series>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Measure {
    Objects,
    Bytes,
}

struct Series {
    recording: Recording,
    peak: u64,
    near_peak: ResourceUse,
}

impl Run {
    pub fn open(at: Duration) -> Self {
        Self {
            latest: Process::default(),
            first: at,
            last: at,
            blank: Recording::default(),
            series: BTreeMap::new(),
        }
    }

    pub fn length(&self) -> Duration {
        self.last.saturating_sub(self.first)
    }

    pub fn is_long_enough(&self) -> bool {
        self.length() >= SHORTEST_RUN
    }

    pub fn record(&mut self, at: Duration, process: Process) {
        for used in &process.resources {
            let bytes = used.outstanding_bytes.map(|bytes| (Measure::Bytes, bytes));
            for (measure, level) in bytes
                .into_iter()
                .chain([(Measure::Objects, used.outstanding)])
            {
                let blank = || Series {
                    recording: self.blank.clone(),
                    peak: 0,
                    near_peak: used.clone(),
                };
                let series = self
                    .series
                    .entry((used.resource, measure))
                    .or_insert_with(blank);
                series.recording.push(at.as_secs_f64(), level as f64);
                series.peak = series.peak.max(level);
                if level as f64 >= NEAR_PEAK * series.peak as f64 {
                    series.near_peak.clone_from(used);
                }
            }
        }
        self.blank.push(at.as_secs_f64(), 0.0);
        (self.last, self.latest) = (at, process);
    }

    /// The process's evidence, with the gate's verdicts in place of the daemon's.
    pub fn judge(self) -> Process {
        let resources = self
            .latest
            .resources
            .iter()
            .map(|used| self.verdict_on(used));
        let mut process = Process {
            resources: resources.collect(),
            forecasts: Vec::new(),
            ..self.latest
        };
        diagnosis::conclude(&mut process);
        process
    }

    fn verdict_on(&self, latest: &ResourceUse) -> ResourceUse {
        let judge = |measure, unit| {
            let series = self.series.get(&(latest.resource, measure))?;
            self.is_long_enough()
                .then(|| (series.recording.judge(unit), series))
        };
        let objects = judge(Measure::Objects, Unit::Objects);
        let bytes = judge(Measure::Bytes, Unit::Bytes);
        let [objects_rate, bytes_rate] =
            [&objects, &bytes].map(|judged| judged.as_ref().map(|(v, _)| v.growth_per_second));
        // Of two equals, the last.
        let worse = bytes
            .into_iter()
            .chain(objects)
            .max_by_key(|(verdict, _)| verdict.state);
        let (state, reason, evidence) = match worse {
            Some((verdict, _)) if verdict.state == State::Stable => {
                (State::Stable, verdict.reason, latest)
            }
            Some((verdict, series)) => (verdict.state, verdict.reason, &series.near_peak),
            None => (
                State::Stable,
                "The run was too short to judge.".to_owned(),
                latest,
            ),
        };
        ResourceUse {
            state,
            reason,
            growth_per_second: objects_rate.unwrap_or(0.0),
            bytes_growth_per_second: bytes_rate,
            ..evidence.clone()
        }
    }
}
