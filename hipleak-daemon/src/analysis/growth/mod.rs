//! The one model of growth, which `docs/growth.md` explains. Its memory and time are bounded.
//!
//! A [`Trend`] keeps a series in buckets, and `fit` estimates a [`Growth`] for each window of it.
//! Every decision is then a [`Threshold`] on those estimates.

mod bucket;
mod climbs;
mod fit;
mod history;
#[cfg(test)]
pub(crate) mod tests;
mod timeline;
mod trend;

use serde::{Deserialize, Serialize};

pub use self::bucket::Statistic;
pub use self::fit::{of_floor, unnoticed};
pub use self::history::History;
pub use self::timeline::Timeline;
pub use self::trend::{Period, Reading, Trend};
use super::thresholds::{STEADY, STRAIGHT, Threshold};
use crate::model::{Gain, Rise, Unit};

/// A rise that has gone on throughout a window, up to now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    /// The median of the rates between any two blocks.
    pub per_second: f64,
    /// The interval that holds two thirds of those rates.
    pub low: f64,
    pub high: f64,
    /// The seconds since the rise began.
    pub span: f64,
    /// What that rate adds over the window.
    pub gain: f64,
    /// The share of its rate that it keeps from one third of the window to the next: 1 for a
    /// straight line, and less for a rise that fades.
    pub pace: f64,
    /// The factor by which each third is at least faster than the one before.
    speed_up: f64,
    /// How much the rate jumps up and down, as a share of it. The pace is uncertain by that much.
    pub bursts: f64,
    /// The largest share of the rise that came from one block to the next.
    pub jump: f64,
    /// The largest gradual fall that the series has had.
    pub drift: f64,
    /// Whether it has gone beyond all that the series did before, or is its first steady climb.
    pub is_new: bool,
    /// Whether it is under way, rather than in a pause.
    pub is_moving: bool,
    /// The level that it rose from.
    base: f64,
    /// The level that its peaks reach by now.
    peak: f64,
    /// How far the series usually falls from a peak.
    dip: f64,
}

impl Growth {
    pub fn meets(&self, threshold: &Threshold, unit: Unit) -> bool {
        let allowance = f64::from(threshold.allows_bursts) * self.bursts;
        self.span >= threshold.span
            && self.gain >= threshold.gain(unit)
            && self.has_steadiness(threshold.steadiness)
            && self.pace + allowance >= threshold.pace
            && self.jump < threshold.jump
            && self.drift <= threshold.drift * self.gain
            && (self.is_new || !threshold.must_be_new)
            && (self.is_moving || !threshold.must_be_moving)
    }

    /// How far above `level` the next peak is likely to be.
    pub fn peak_above(&self, level: f64) -> f64 {
        (self.peak - level).min(self.dip).max(0.0)
    }

    /// How much of the gain is still held at `level`.
    pub fn held(&self, level: f64) -> f64 {
        (level + self.dip - self.base).min(self.gain)
    }

    /// The seconds that it takes to add `amount` at a rate from its interval, if it goes on fading
    /// or speeding up as it has. That is infinite if it levels off first.
    pub fn seconds_to_add(&self, amount: f64, per_second: f64) -> f64 {
        if self.is_straight() {
            return amount / (per_second * (self.speed_up - self.bursts).clamp(1.0, 2.0));
        }
        // The rate falls by the pace in each third of the window.
        let pace = (self.pace + self.bursts) / STRAIGHT;
        let decay = -pace.ln() * 3.0 * self.per_second / self.gain;
        let share_of_the_rest = amount * decay / (per_second * pace.sqrt());
        if share_of_the_rest < 1.0 {
            -(-share_of_the_rest).ln_1p() / decay
        } else {
            f64::INFINITY
        }
    }

    fn has_steadiness(&self, least: f64) -> bool {
        self.low >= least * self.per_second
    }

    /// The level that it has risen to.
    fn top(&self) -> f64 {
        self.base + self.gain
    }

    fn is_straight(&self) -> bool {
        self.pace + self.bursts >= STRAIGHT
    }

    pub fn is_fading(&self) -> bool {
        self.pace + self.bursts < STEADY
    }

    pub fn gain_in(&self, unit: Unit) -> Gain {
        let Self {
            per_second, span, ..
        } = *self;
        Gain {
            unit,
            amount: per_second * span,
            seconds: span,
            per_second,
        }
    }

    pub fn describe(&self) -> Rise {
        Rise {
            per_second: self.per_second,
            low_per_second: self.low,
            high_per_second: self.high,
            seconds: self.span,
            gain: self.gain,
            fading: self.is_fading(),
            new: self.is_new,
        }
    }
}

/// Whether a number can be a time or a level. Sums of such numbers stay finite.
pub fn is_usable(number: f64) -> bool {
    number.abs() < 1e20
}
