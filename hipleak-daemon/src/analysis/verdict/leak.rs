//! A leak from the moment that it is called until it clears.

use serde::{Deserialize, Serialize};

use super::rise::Rise;
use super::total::Total;
use super::{DAY, Growth, HOUR, Trend};

/// The floor has moved once it gains this share of a step. Less is noise.
const NOTCH: f64 = 0.2;
/// A process works while it uses this share of the CPU that it used while leaking.
const WORKING_SHARE: f64 = 0.25;
/// And at least this share of a core.
pub const LEAST_LOAD: f64 = 0.01;

/// How a leak ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cleared {
    GivenBack,
    TurnedOver,
    FlatAtWork,
    FlatForADay,
}

/// Observed time, and the CPU time used in it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Period {
    pub seconds: f64,
    pub cpu_seconds: f64,
}

impl Period {
    fn extend(&mut self, by: Self) {
        self.seconds += by.seconds;
        self.cpu_seconds += by.cpu_seconds;
    }

    /// The cores in use.
    fn load(self) -> f64 {
        self.cpu_seconds / self.seconds.max(1e-3)
    }
}

/// A leak that has been called.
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
    /// The seconds from `base` to `top`.
    pub span: f64,
    /// The time since the call in which the floor was moving.
    moving: Period,
    /// The time since `top`.
    flat: Period,
    /// The seconds of `flat` in which the process worked.
    worked: f64,
    /// The releases a second during the rise, if it kept most of what it made, as a ring does
    /// until it is full.
    #[serde(default)]
    churn: Option<f64>,
    /// How much has been replaced at a level floor, beyond what that churn explains.
    #[serde(default)]
    turnover: f64,
    pub cleared: Option<Cleared>,
}

impl Leak {
    pub fn new(rise: &Rise, released: &Total) -> Self {
        Self {
            step: rise.step,
            notch: NOTCH * rise.rate() * rise.step,
            base: rise.base(),
            top: rise.base() + rise.gain(),
            span: rise.span(),
            moving: Period::default(),
            flat: Period::default(),
            worked: 0.0,
            churn: rise.rate_of(released).filter(|&churn| churn < rise.rate()),
            turnover: 0.0,
            cleared: None,
        }
    }

    /// Follows the floor for one more period, in which `replaced` was released and made anew.
    pub fn follow(&mut self, trend: &Trend, period: Period, replaced: f64) {
        let level = trend.floor.over(self.step);
        // Also after it has cleared as flat: a slow fall is flat for an hour first.
        if level <= f64::midpoint(self.base, self.top) {
            self.cleared = Some(Cleared::GivenBack);
        }
        if self.cleared.is_some() {
            return;
        }
        self.flat.extend(period);
        if period.load() >= (WORKING_SHARE * self.moving.load()).max(LEAST_LOAD) {
            self.worked += period.seconds;
        }
        if level >= self.top + self.notch {
            if self.pause().is_none() {
                self.moving.extend(self.flat);
            }
            self.top = level;
            self.span += self.flat.seconds;
            (self.flat, self.worked) = (Period::default(), 0.0);
        }
        self.turnover = match self.churn.filter(|_| trend.growth_per_second() <= 0.0) {
            Some(churn) => (self.turnover + replaced - 2.0 * churn * period.seconds).max(0.0),
            None => 0.0,
        };
        if self.turnover > self.notch {
            self.cleared = Some(Cleared::TurnedOver);
        } else if self.worked >= HOUR.max(self.usual_pause()) {
            self.cleared = Some(Cleared::FlatAtWork);
        } else if self.flat.seconds >= DAY.max(self.usual_pause()) {
            self.cleared = Some(Cleared::FlatForADay);
        }
    }

    pub fn gain(&self) -> f64 {
        self.top - self.base
    }

    /// The growth over its whole life.
    pub fn growth(&self) -> Growth {
        Growth {
            per_second: self.gain() / self.span.max(1.0),
            span: self.span,
        }
    }

    /// A leak that moves once in hours is not cured between two of its moves.
    fn usual_pause(&self) -> f64 {
        2.0 * self.step
    }

    /// For how long the floor has stood still, if that is longer than usual.
    pub fn pause(&self) -> Option<f64> {
        Some(self.flat.seconds).filter(|&flat| flat > self.usual_pause())
    }

    /// Whether this was given back, and `rise` could be the same again. So a daily cycle or a
    /// slow collector is called only once.
    pub fn excuses(&self, rise: &Rise) -> bool {
        self.cleared == Some(Cleared::GivenBack)
            && rise.gain() <= 2.0 * self.gain()
            && rise.span() <= 2.0 * self.span
    }

    pub fn shift(&mut self, delta: f64) {
        self.base += delta;
        self.top += delta;
    }
}
