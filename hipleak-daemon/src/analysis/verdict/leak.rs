//! A leak from the moment that it is called until it clears.

use serde::{Deserialize, Serialize};

use crate::analysis::growth::{Growth, Period, Trend};
use crate::analysis::thresholds::{BLOCKS, CLEARLY, CURED_AFTER, DAY, IDLE_LOAD, MATERIAL};
use crate::model::Cleared;

/// A leak that has been called.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leak {
    /// Two blocks of the rise that showed it. Its floor is the lowest value of so many seconds.
    step: f64,
    /// The least gain that is more than noise.
    #[serde(alias = "notch")]
    least_move: f64,
    /// The floor where it began.
    base: f64,
    /// The floor after its last move.
    top: f64,
    /// The seconds from `base` to `top`.
    pub span: f64,
    /// The time since the call in which the floor was moving.
    moving: Period,
    /// The time since `top`.
    pub flat: Period,
    /// The seconds of `flat` in which the process worked.
    worked: f64,
    /// The releases a second during the rise, if it kept most of what it made, as a ring does
    /// until it is full.
    #[serde(default)]
    churn: Option<f64>,
    /// How much has been replaced at a level floor, beyond what that churn explains.
    #[serde(default)]
    turnover: f64,
    /// Its growth when that was last clear.
    #[serde(default)]
    growth: Option<Growth>,
    pub cleared: Option<Cleared>,
}

impl Leak {
    /// `churn` is the releases a second during the rise.
    pub fn new(rise: &Growth, trend: &Trend, churn: Option<f64>) -> Self {
        let step = 2.0 * rise.span / BLOCKS as f64;
        let (top, span) = (trend.lowest(step), rise.span - step);
        Self {
            step,
            least_move: MATERIAL * rise.per_second * step,
            base: top - rise.per_second * span,
            top,
            span,
            growth: Some(*rise),
            moving: Period::default(),
            flat: Period::default(),
            worked: 0.0,
            churn: churn.filter(|&churn| churn < rise.per_second),
            turnover: 0.0,
            cleared: None,
        }
    }

    /// Follows the floor for one more period, in which `replaced` was released and made anew.
    pub fn follow(&mut self, trend: &Trend, period: Period, replaced: f64) {
        let level = trend.lowest(self.step);
        // Also after it has cleared as flat: a slow fall is flat for an hour first.
        if level <= f64::midpoint(self.base, self.top) {
            self.cleared = Some(Cleared::GivenBack);
        }
        if self.cleared.is_some() {
            return;
        }
        self.flat.extend(period);
        self.growth = trend.growth().or(self.growth);
        if period.load() >= (MATERIAL * self.moving.load()).max(IDLE_LOAD) {
            self.worked += period.seconds;
        }
        if level >= self.top + self.least_move {
            if !self.is_resting() {
                self.moving.extend(self.flat);
            }
            self.top = level;
            self.span += self.flat.seconds;
            (self.flat, self.worked) = (Period::default(), 0.0);
        }
        self.turnover = match self.churn.filter(|_| trend.growth().is_none()) {
            Some(churn) => (self.turnover + replaced - 2.0 * churn * period.seconds).max(0.0),
            None => 0.0,
        };
        if self.turnover > self.least_move {
            self.cleared = Some(Cleared::TurnedOver);
        } else if self.worked >= CURED_AFTER.max(self.usual_pause()) {
            self.cleared = Some(Cleared::FlatAtWork);
        } else if self.flat.seconds >= DAY.max(self.usual_pause()) {
            self.cleared = Some(Cleared::FlatForADay);
        }
    }

    pub fn gain(&self) -> f64 {
        self.top - self.base
    }

    pub fn growth(&self) -> Option<Growth> {
        self.growth.filter(|_| !self.is_resting())
    }

    /// A leak that moves once in hours is not cured between two of its moves.
    fn usual_pause(&self) -> f64 {
        2.0 * self.step
    }

    fn is_resting(&self) -> bool {
        self.flat.seconds > self.usual_pause()
    }

    /// Whether this was given back, and `rise` could be the same again. So a daily cycle or a
    /// slow collector is called only once.
    pub fn excuses(&self, rise: &Growth) -> bool {
        self.cleared == Some(Cleared::GivenBack)
            && rise.gain <= CLEARLY * self.gain()
            && rise.span <= CLEARLY * self.span
    }

    pub fn shift(&mut self, delta: f64) {
        self.base += delta;
        self.top += delta;
    }
}
