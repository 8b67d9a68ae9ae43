//! How fast the floor of a figure rises, and when that exhausts a limit.

use std::iter;

use serde::{Deserialize, Serialize};

use super::floor::Floor;
use super::history::History;
use super::rise::{Rise, STEPS, SuffixMinima};
use super::{DAY, MINUTE, is_usable};
use crate::model::Point;

/// Six steps of this many seconds make the half minute that growth must last.
const SHORTEST_STEP: f64 = 5.0;
/// Each window is this much longer than the last, so that one fits stairs of any period.
const STEP_RATIO: f64 = 1.12;
/// A wait of more than this many sampling intervals is a gap.
const GAP: f64 = 4.0;
/// A shorter window gives the rate if it is this many times as fast: something new has begun.
const NEW_RATE: f64 = 4.0;
/// A forecast looks at most this many times as far ahead as the growth has lasted.
const REACH: f64 = 20.0;
/// Nor does it look further than this.
const HORIZON: f64 = 7.0 * DAY;

/// A sustained rise of the floor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    /// Its rate; zero where there is none.
    pub per_second: f64,
    /// For how many seconds it has been seen.
    pub span: f64,
}

/// The seconds until `growth` uses up `headroom`, if that is in sight.
pub fn time_to_exhaustion(headroom: f64, growth: Growth) -> Option<f64> {
    let seconds = headroom / growth.per_second;
    let in_sight = growth.per_second > 0.0 && seconds <= (REACH * growth.span).min(HORIZON);
    in_sight.then_some(seconds.max(0.0))
}

/// Follows the floor of one figure.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trend {
    /// On a clock that counts only the time observed.
    pub(super) floor: Floor,
    /// On the caller's clock.
    history: History<120>,
    /// The observed seconds between the last two samples.
    interval: Option<f64>,
    growth: Growth,
}

impl Trend {
    /// Adds a sample, at seconds on any axis. One that is not a number is ignored.
    pub fn observe(&mut self, at: f64, value: f64) {
        if self.record(at, value).is_some() {
            self.update();
        }
    }

    /// The present growth. It is zero after a single step, and once a rise has stopped.
    pub fn growth(&self) -> Growth {
        self.growth
    }

    /// The rate of [`Self::growth`].
    pub fn growth_per_second(&self) -> f64 {
        self.growth.per_second
    }

    /// At most 120 points for a plot, from the first sample to the latest.
    pub fn history(&self) -> Vec<Point> {
        self.history.points().to_vec()
    }

    /// Moves the whole past by `delta`, so that a corrected level is no step.
    pub fn shift(&mut self, delta: f64) {
        if is_usable(delta) {
            self.floor.shift(delta);
            self.history.shift(delta);
        }
    }

    /// Stores a sample, and returns the observed seconds since the one before.
    pub(super) fn record(&mut self, at: f64, value: f64) -> Option<f64> {
        if !(is_usable(at) && is_usable(value)) {
            return None;
        }
        let (now, before) = self.floor.latest().unwrap_or((0.0, value));
        let passed = self.history.points().last().map_or(0.0, |last| at - last.0);
        let observed = self.observed(passed);
        // A gap is cut out, and with it whatever the known growth added meanwhile.
        let unseen = (self.growth.per_second * (passed - observed)).min(value - before);
        if unseen > 0.0 {
            self.floor.shift(unseen);
        }
        self.floor.push(now + observed, value);
        self.history.push(at, value);
        Some(observed)
    }

    /// How much of a wait counts. An outage, a suspend and a clock step all count for little.
    fn observed(&mut self, passed: f64) -> f64 {
        let usual = self.interval.unwrap_or(5.0 * MINUTE).max(1.0);
        if passed < 0.0 {
            return self.interval.unwrap_or_default();
        }
        if passed > GAP * usual {
            // Should the samples have become rarer for good, a few of them teach the new interval.
            self.interval = Some(GAP * usual);
            return usual;
        }
        if passed > 0.0 {
            self.interval = Some(passed);
        }
        passed
    }

    /// Updates the growth, and returns the windows in which the floor is rising, shortest first.
    pub(super) fn update(&mut self) -> (SuffixMinima, Vec<Rise>) {
        let minima = SuffixMinima::of(self.floor.points());
        let rises: Vec<Rise> = steps(SHORTEST_STEP, minima.longest_step())
            .filter_map(|step| minima.rise(STEPS, step))
            .filter(|rise| !rise.has_stopped())
            .collect();
        self.growth = growth(&rises, self.floor.points()).unwrap_or_default();
        (minima, rises)
    }
}

/// The step lengths to try, shortest first.
pub(super) fn steps(shortest: f64, longest: f64) -> impl Iterator<Item = f64> {
    iter::successors(Some(shortest), |step| Some(step * STEP_RATIO))
        .take_while(move |&step| step < longest)
}

/// The longest straight window gives the best rate, because it averages over bursts and pauses.
fn growth(rises: &[Rise], points: &[Point]) -> Option<Growth> {
    let clear = |rise: &Rise| rise.is_gradual() && !rise.could_be_noise(points);
    let straight = |rise: &Rise| {
        let shares = rise.thirds().map(|rate| rate / rise.rate());
        // Noise falls into line now and then, but hardly for minutes.
        shares.iter().all(|share| (0.75..1.25).contains(share))
            && (rise.step >= MINUTE || clear(rise))
    };
    let longest = rises.iter().rposition(straight);
    let longest = longest.or_else(|| rises.iter().position(clear))?;
    let mut rise = &rises[longest];
    for shorter in rises[..longest].iter().rev() {
        if shorter.rate() > NEW_RATE * rise.rate() && clear(shorter) {
            rise = shorter;
        }
    }
    Some(Growth {
        per_second: rise.rate(),
        span: rise.span(),
    })
}
