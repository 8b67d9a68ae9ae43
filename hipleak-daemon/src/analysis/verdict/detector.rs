//! The verdict on one series.

use serde::{Deserialize, Serialize};

use super::leak::{Cleared, Leak, Period};
use super::rule::Rule;
use super::total::Total;
use super::{Growth, Sensitivity, Trend, Unit, Verdict, is_usable};
use crate::model::{Point, State};
use crate::text::duration;

/// One reading of a series.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// Seconds on any axis. It may have gaps and steps.
    pub at: f64,
    /// The level, which may be negative.
    pub value: f64,
    /// The CPU time that the process has used so far, which tells a cure from an idle night.
    pub cpu_seconds: Option<f64>,
}

/// What else is known at the moment of a [`Sample`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Context {
    /// The releases so far, in the series' unit, which tell a full ring from a leak that pauses.
    pub released: Option<f64>,
    /// How much a runtime is known to keep in a pool. No gain within that is a leak.
    pub pool: f64,
}

/// Judges the outstanding objects, or bytes, of one resource in one process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Detector {
    unit: Unit,
    trend: Trend,
    /// The process's CPU time.
    #[serde(default)]
    work: Total,
    #[serde(default)]
    released: Total,
    /// The latest leak, cleared or not. Boxed, because few series ever have one.
    leak: Option<Box<Leak>>,
}

impl Detector {
    /// A detector that has seen nothing.
    pub fn new(unit: Unit) -> Self {
        Self {
            unit,
            trend: Trend::default(),
            work: Total::default(),
            released: Total::default(),
            leak: None,
        }
    }

    /// Adds a sample. One that is not a number is ignored.
    pub fn observe(&mut self, sample: Sample, sensitivity: Sensitivity) {
        self.observe_with(sample, Context::default(), sensitivity);
    }

    /// The same, where more is known.
    pub fn observe_with(&mut self, sample: Sample, context: Context, sensitivity: Sensitivity) {
        let before = self.trend.floor.latest();
        let Some(seconds) = self.trend.record(sample.at, sample.value) else {
            return;
        };
        let (now, _) = self.trend.floor.latest().unwrap_or_default();
        let period = Period {
            seconds,
            cpu_seconds: self.work.add(now, sample.cpu_seconds),
        };
        let fall = before.map_or(0.0, |(_, before)| (before - sample.value).max(0.0));
        let replaced = self.released.add(now, context.released) - fall;

        if let Some(leak) = &mut self.leak {
            let was_open = leak.cleared.is_none();
            leak.follow(&self.trend, period, replaced.max(0.0));
            if was_open && leak.cleared.is_some() {
                // Or a long window would call the same rise again.
                self.trend.floor.forget_before(now);
            }
        }

        let (minima, rises) = self.trend.update();
        self.work.forget_before(minima.start());
        self.released.forget_before(minima.start());
        if self.open_leak().is_none() {
            let rule = Rule::new(self.unit, sensitivity, context.pool);
            let excused = |rise: &_| self.leak.as_ref().is_some_and(|leak| leak.excuses(rise));
            let creeps = || rule.creeps(&rises, &self.trend.floor, &self.work);
            let creep = || creeps().find(|rise| !excused(rise));
            if let Some(rise) = rule.flood(&minima, &rises).or_else(creep) {
                self.leak = Some(Box::new(Leak::new(&rise, &self.released)));
            }
        }
    }

    /// The state alone, which is cheaper than [`Self::verdict`].
    pub fn state(&self) -> State {
        if self.open_leak().is_some() {
            State::Leaking
        } else if self.trend.growth_per_second() > 0.0 {
            State::Growing
        } else {
            State::Stable
        }
    }

    /// The state, the rate and the reason.
    pub fn verdict(&self) -> Verdict {
        Verdict {
            state: self.state(),
            growth_per_second: self.growth().per_second,
            reason: self.reason(),
        }
    }

    /// The present growth, for [`super::time_to_exhaustion`].
    pub fn growth(&self) -> Growth {
        let growth = self.trend.growth();
        match self.open_leak() {
            // Too uneven for any one window, yet still moving.
            Some(leak) if growth.per_second <= 0.0 && leak.pause().is_none() => leak.growth(),
            _ => growth,
        }
    }

    /// Moves the whole past by `delta`, so that a corrected level is no step.
    pub fn shift(&mut self, delta: f64) {
        self.trend.shift(delta);
        if let Some(leak) = self.leak.as_mut().filter(|_| is_usable(delta)) {
            leak.shift(delta);
        }
    }

    /// At most 120 points for a plot, from the first sample to the latest.
    pub fn history(&self) -> Vec<Point> {
        self.trend.history()
    }

    fn open_leak(&self) -> Option<&Leak> {
        self.leak.as_deref().filter(|leak| leak.cleared.is_none())
    }

    fn reason(&self) -> String {
        let growth = self.growth();
        let rate = || self.unit.rate(growth.per_second);
        if let Some(leak) = self.open_leak() {
            let (gain, span) = (self.unit.amount(leak.gain()), duration(leak.span));
            return match leak.pause().filter(|_| growth.per_second <= 0.0) {
                None => format!(
                    "The floor has risen by {gain} in {span} and keeps rising at {}.",
                    rate()
                ),
                Some(pause) => format!(
                    "The floor rose by {gain} in {span} and has paused for {}, too short to \
                     call it cured.",
                    duration(pause)
                ),
            };
        }
        if growth.per_second > 0.0 {
            return format!(
                "The floor has risen at {} for {}, which a warm-up could still explain.",
                rate(),
                duration(growth.span)
            );
        }
        match self.leak.as_ref().and_then(|leak| leak.cleared) {
            None => "The floor is not rising.",
            Some(Cleared::GivenBack) => {
                "The floor is not rising, and half or more of an earlier gain was given back."
            }
            Some(Cleared::TurnedOver) => {
                "An earlier rise has ended: objects are now released as fast as they are made."
            }
            Some(Cleared::FlatAtWork) => {
                "An earlier rise has ended: the floor stayed flat for an hour of work."
            }
            Some(Cleared::FlatForADay) => {
                "An earlier rise has ended: the floor stayed flat for a day."
            }
        }
        .to_owned()
    }
}
