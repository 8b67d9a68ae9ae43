//! One resource of one process: its level, the verdict on it, and where its objects were made.

use serde::{Deserialize, Serialize};

use crate::analysis::ledger::{Counters, Summary};
use crate::analysis::level::{Level, gauge};
use crate::analysis::verdict::{Detector, Sample, Sensitivity, Unit, Verdict};
use crate::catalog::Resource;
use crate::model::observation::Count;
use crate::model::{Accuracy, Point, ResourceUse, State};

pub struct Meter {
    resource: Resource,
    pub level: Level,
    pub past: Past,
    pub summary: Option<Summary>,
    pub paused_seconds: f64,
}

/// What a restart of hipleak must not lose.
#[derive(Clone, Serialize, Deserialize)]
pub struct Past {
    objects: Series,
    bytes: Option<Series>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Series {
    latest: f64,
    detector: Detector,
}

/// When a sample is taken, and how it is judged.
#[derive(Clone, Copy)]
pub struct Moment {
    /// In Unix seconds.
    pub at: f64,
    /// On the tracker's own clock.
    pub now: f64,
    /// The seconds since the sample before.
    pub elapsed: f64,
    pub cpu_seconds: Option<f64>,
    pub sensitivity: Sensitivity,
}

impl Series {
    fn new(unit: Unit) -> Self {
        Self {
            latest: 0.0,
            detector: Detector::new(unit),
        }
    }

    fn observe(&mut self, value: f64, moment: Moment) {
        self.latest = value;
        self.detector.observe(
            Sample {
                at: moment.at,
                value,
                cpu_seconds: moment.cpu_seconds,
            },
            moment.sensitivity,
        );
    }

    /// Moves the past so that it ends at `value`, which is then no step.
    fn rebase(&mut self, value: f64) {
        self.detector.shift(value - self.latest);
        self.latest = value;
    }

    /// A lower bound's past can lie below zero. It is lifted whole, so that its shape shows.
    fn history(&self) -> Vec<Point> {
        let points = self.detector.history();
        let lowest = points.iter().map(|&(_, value)| value).fold(0.0, f64::min);
        points
            .iter()
            .map(|&(at, value)| (at, value - lowest))
            .collect()
    }
}

impl Meter {
    pub fn new(resource: Resource) -> Self {
        Self::resume(
            resource,
            Past {
                objects: Series::new(Unit::Objects),
                bytes: resource.has_bytes().then(|| Series::new(Unit::Bytes)),
            },
        )
    }

    /// Goes on from an earlier run of hipleak. The kernel's counters have begun again at zero.
    pub fn resume(resource: Resource, mut past: Past) -> Self {
        past.objects.rebase(0.0);
        past.bytes.iter_mut().for_each(|bytes| bytes.rebase(0.0));
        Self {
            resource,
            level: Level::new(resource),
            past,
            summary: None,
            paused_seconds: 0.0,
        }
    }

    /// Adds the present level to the history.
    pub fn observe(&mut self, moment: Moment) {
        self.observe_level(Unit::Objects, self.level.objects(), moment);
        self.observe_level(Unit::Bytes, self.level.bytes(), moment);
    }

    pub fn observe_level(&mut self, unit: Unit, level: f64, moment: Moment) {
        match (unit, &mut self.past.bytes) {
            (Unit::Objects, _) => self.past.objects.observe(level, moment),
            (Unit::Bytes, Some(bytes)) => bytes.observe(level, moment),
            (Unit::Bytes, None) => {}
        }
    }

    /// Takes `missed` as the number of objects that the counter lacks, and always has.
    pub fn correct(&mut self, missed: f64) {
        self.level.correct(missed);
        self.past.objects.rebase(self.level.objects());
    }

    pub fn outstanding(&self) -> u64 {
        gauge(self.level.objects())
    }

    pub fn counters(&self) -> Counters {
        let Count {
            epoch,
            lost_releases,
            ..
        } = self.level.counter;
        Counters {
            outstanding: self.outstanding(),
            epoch,
            lost_releases,
        }
    }

    pub fn state(&self) -> State {
        self.state_in(self.worse())
    }

    pub fn state_in(&self, unit: Unit) -> State {
        self.detector(unit).state()
    }

    pub fn verdict_in(&self, unit: Unit) -> Verdict {
        self.detector(unit).verdict()
    }

    fn detector(&self, unit: Unit) -> &Detector {
        let bytes = self.past.bytes.as_ref().filter(|_| unit == Unit::Bytes);
        &bytes.unwrap_or(&self.past.objects).detector
    }

    fn worse(&self) -> Unit {
        if self.state_in(Unit::Bytes) > self.state_in(Unit::Objects) {
            Unit::Bytes
        } else {
            Unit::Objects
        }
    }

    /// `memory_growth` is that of the whole process, in bytes a second.
    pub fn describe(&self, memory_growth: f64) -> ResourceUse {
        let Past { objects, bytes } = &self.past;
        let (outstanding, verdict) = (self.outstanding(), self.verdict_in(self.worse()));
        let growth_per_second = objects.detector.growth().per_second;
        let mut summary = self.summary.clone().filter(|_| outstanding > 0);
        // Samples from windows stand for the pauses too; those of a late process do not stand for its past.
        if let Some(summary) = summary
            .as_mut()
            .filter(|summary| summary.has_gaps || self.level.accuracy() == Accuracy::Scanned)
        {
            summary.share_out_of(outstanding);
        }
        let (ages, sites) = summary
            .map(|summary| (summary.ages, summary.sites))
            .unwrap_or_default();
        ResourceUse {
            resource: self.resource,
            outstanding,
            outstanding_bytes: bytes.as_ref().map(|_| gauge(self.level.bytes())),
            acquired: self.level.counter.acquired,
            released: self.level.counter.released,
            accuracy: self.level.accuracy(),
            throttled: self.level.is_throttled(),
            paused_seconds: self.paused_seconds,
            state: verdict.state,
            reason: verdict.reason,
            growth_per_second,
            bytes_growth_per_second: bytes
                .as_ref()
                .map(|bytes| bytes.detector.growth().per_second),
            memory_per_object: (memory_growth > 0.0 && growth_per_second > 0.0)
                .then(|| memory_growth / growth_per_second),
            ages,
            sites,
            history: objects.history(),
            bytes_history: bytes.as_ref().map(Series::history).unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_keeps_the_shape_of_the_plot() {
        let mut meter = Meter::new(Resource::HipEvent);
        for step in 0..4 {
            let moment = Moment {
                at: f64::from(5 * step),
                now: 0.0,
                elapsed: 5.0,
                cpu_seconds: None,
                sensitivity: Sensitivity::Normal,
            };
            meter.past.objects.observe(f64::from(100 * step), moment);
        }
        let before = meter.describe(0.0).history;
        assert_eq!(before.last(), Some(&(15.0, 300.0)));
        let resumed = Meter::resume(Resource::HipEvent, meter.past);
        assert_eq!(resumed.describe(0.0).history, before);
    }
}
