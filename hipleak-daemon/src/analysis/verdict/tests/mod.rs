//! `families` scores the detector on many seeded histories; the other tests each pin one promise.

mod clearing;
mod detector;
mod families;
mod healthy;
mod leaking;

use super::{Context, Detector};
use crate::analysis::growth::Reading;
use crate::analysis::growth::tests::{assert_near, synthetic};
use crate::model::{Sensitivity, State, Unit};

/// A process whose life a test writes one phase at a time.
#[derive(Clone)]
struct Life {
    detector: Detector,
    sensitivity: Sensitivity,
    interval: f64,
    at: f64,
    value: f64,
    /// The cores that it uses.
    load: f64,
    cpu_seconds: f64,
    /// The objects that it releases and makes anew, each second.
    churn: f64,
    released: f64,
    pool: f64,
    /// Each state that it entered, and when.
    changes: Vec<(State, f64)>,
}

impl Life {
    fn new(unit: Unit, interval: f64) -> Self {
        Self {
            detector: Detector::new(unit),
            sensitivity: Sensitivity::Normal,
            interval,
            at: 0.0,
            value: 0.0,
            load: 1.0,
            cpu_seconds: 0.0,
            churn: 0.0,
            released: 0.0,
            pool: 0.0,
            changes: Vec::new(),
        }
    }

    fn grow(&mut self, per_second: f64, seconds: f64) -> &mut Self {
        let end = self.at + seconds;
        while self.at < end {
            let before = self.detector.state();
            let sample = Reading {
                at: self.at,
                value: self.value.floor(),
                cpu_seconds: Some(self.cpu_seconds),
            };
            let context = Context {
                released: Some(self.released),
                pool: self.pool,
            };
            self.detector.observe(sample, context, self.sensitivity);
            if self.detector.state() != before {
                self.changes.push((self.detector.state(), self.at));
            }
            self.at += self.interval;
            self.value += per_second * self.interval;
            self.released += self.churn * self.interval;
            self.cpu_seconds += self.load * self.interval;
        }
        self
    }

    fn rest(&mut self, seconds: f64) -> &mut Self {
        self.grow(0.0, seconds)
    }

    fn jump(&mut self, by: f64) -> &mut Self {
        self.value += by;
        self.released += (-by).max(0.0);
        self
    }

    fn state(&self) -> State {
        self.detector.state()
    }

    fn rate(&self) -> f64 {
        self.detector.growth().map_or(0.0, |it| it.per_second)
    }

    /// The times at which it entered a state.
    fn became(&self, state: State) -> Vec<f64> {
        let entries = self.changes.iter().filter(|change| change.0 == state);
        entries.map(|change| change.1).collect()
    }

    fn calls(&self) -> usize {
        self.became(State::Leaking).len()
    }
}
