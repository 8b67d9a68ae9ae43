//! The low points of a series, in less detail the older they are.

use serde::{Deserialize, Serialize};

use crate::model::Point;

/// Time is cut into slots no wider than their age divided by this, and each keeps its lowest
/// point. So every window holds at least this many, and twice the history takes this many more.
const RESOLUTION: f64 = 14.0;
/// The oldest points go beyond this many, which takes weeks of a series that never rests.
const MOST_POINTS: usize = 256;

/// The low points of a series, oldest first and ending at the latest sample.
///
/// A run of equal values is kept as its last point, so a constant series takes one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Floor(Vec<Point>);

impl Floor {
    /// Adds a sample that is no older than the others.
    pub fn push(&mut self, now: f64, value: f64) {
        self.0.pop_if(|last| last.1.total_cmp(&value).is_eq());
        self.0.dedup_by(|later, kept| {
            // Powers of two nest, so a slot that ages only ever joins its neighbour.
            let width = power_of_two_below(((now - later.0) / RESOLUTION).max(1.0));
            let together = (later.0 / width).floor() * width <= kept.0;
            if together && later.1 <= kept.1 {
                *kept = *later;
            }
            together
        });
        if self.0.len() >= MOST_POINTS {
            self.0.remove(0);
        }
        self.0.push((now, value));
    }

    pub fn points(&self) -> &[Point] {
        &self.0
    }

    pub fn latest(&self) -> Option<Point> {
        self.0.last().copied()
    }

    /// The lowest value of the last `seconds`.
    pub fn over(&self, seconds: f64) -> f64 {
        let (now, latest) = self.latest().unwrap_or_default();
        let recent = self.0.iter().rev().take_while(|(at, _)| now - at < seconds);
        recent.fold(latest, |lowest, &(_, value)| lowest.min(value))
    }

    /// The most that it has lost in one gradual fall, as a load does in the evening.
    ///
    /// A collection or an unload is one or two drops, and does not count. Any fall becomes one
    /// drop as its slots merge, so a drawdown is remembered for a few times as long as it took.
    pub fn drawdown(&self) -> f64 {
        let gradual = |fall: &[Point]| {
            let drops = || fall.windows(2).map(|pair| pair[0].1 - pair[1].1);
            drops().sum::<f64>() - 2.0 * drops().fold(0.0, f64::max)
        };
        let falls = self.0.chunk_by(|before, after| after.1 < before.1);
        falls.map(gradual).fold(0.0, f64::max)
    }

    /// Moves every point up by `delta`.
    pub fn shift(&mut self, delta: f64) {
        for (_, value) in &mut self.0 {
            *value += delta;
        }
    }

    /// Drops all before the last point that is no later than `time`.
    pub fn forget_before(&mut self, time: f64) {
        let earlier = self.0.partition_point(|point| point.0 <= time);
        self.0.drain(..earlier.saturating_sub(1));
    }
}

fn power_of_two_below(number: f64) -> f64 {
    const FRACTION: u64 = (1 << (f64::MANTISSA_DIGITS - 1)) - 1;
    f64::from_bits(number.to_bits() & !FRACTION)
}
