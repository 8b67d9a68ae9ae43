//! A leak from the moment that it is called until it clears.

use serde::{Deserialize, Serialize};

use super::floor::Floor;
use super::rise::{LEAST_SHARE, Rise};
use super::rule::Swing;
use super::{DAY, HOUR};

/// A process works while it uses this share of the CPU that it used while leaking.
const WORKING_SHARE: f64 = 0.25;
/// And at least this share of a core.
const LEAST_LOAD: f64 = 0.01;

/// How a leak ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cleared {
    GivenBack,
    FlatAtWork,
    FlatForADay,
}

/// A leak that has been called. Times are observed seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leak {
    /// The step of the rise that showed it. Its floor is the lowest value of so many seconds.
    step: f64,
    /// The least gain that is more than noise.
    notch: f64,
    /// The floor where it began.
    base: f64,
    /// The floor at its last notch.
    top: f64,
    /// The time from `base` to `top`.
    span: f64,
    /// The time since `top`.
    flat: f64,
    /// The part of `flat` in which the process worked.
    worked: f64,
    /// The time since it was called, and the CPU time used in it.
    watched: f64,
    cpu_seconds: f64,
    /// The cores that the process used on average, up to `top`.
    load: f64,
}

impl Leak {
    pub fn new(rise: &Rise) -> Self {
        let (_, base) = rise.start();
        Self {
            step: rise.step,
            notch: LEAST_SHARE * rise.rate() * rise.step,
            base,
            top: base + rise.gain(),
            span: rise.span(),
            flat: 0.0,
            worked: 0.0,
            watched: 0.0,
            cpu_seconds: 0.0,
            load: 0.0,
        }
    }

    /// Follows the floor for `seconds` more, in which the process used `load` cores.
    pub fn follow(&mut self, floor: &Floor, seconds: f64, load: f64) -> Option<Cleared> {
        self.flat += seconds;
        self.watched += seconds;
        self.cpu_seconds += load * seconds;
        if load >= (WORKING_SHARE * self.load).max(LEAST_LOAD) {
            self.worked += seconds;
        }
        let level = floor.over(self.step);
        if level >= self.top + self.notch {
            self.top = level;
            self.span += self.flat;
            self.load = self.cpu_seconds / self.watched.max(1.0);
            (self.flat, self.worked) = (0.0, 0.0);
        }
        // A leak that moves once in hours is not cured between two of its moves.
        let pause = 2.0 * self.step;
        if level <= f64::midpoint(self.base, self.top) {
            Some(Cleared::GivenBack)
        } else if self.worked >= HOUR.max(pause) {
            Some(Cleared::FlatAtWork)
        } else if self.flat >= DAY.max(pause) {
            Some(Cleared::FlatForADay)
        } else {
            None
        }
    }

    /// What it has gained, and in what time.
    pub fn size(&self) -> Swing {
        Swing {
            gain: self.top - self.base,
            span: self.span,
        }
    }

    /// For how long the floor has stood still, if that is longer than a step.
    pub fn pause(&self) -> Option<f64> {
        (self.flat > self.step).then_some(self.flat)
    }

    pub fn shift(&mut self, delta: f64) {
        self.base += delta;
        self.top += delta;
    }
}
