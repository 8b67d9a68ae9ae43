//! The past of a counter, such as CPU time, for as long as the floor has been rising.

use serde::{Deserialize, Serialize};

use super::floor::Floor;
use super::is_usable;

/// A counter's running total on the floor's clock. A reset of the counter adds nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Total {
    reading: Option<f64>,
    past: Floor,
}

impl Total {
    /// Takes a reading, and returns what the counter has added since the one before.
    pub fn add(&mut self, now: f64, reading: Option<f64>) -> f64 {
        let before = self.reading;
        self.reading = reading.filter(|&reading| is_usable(reading));
        let added = self.reading.zip(before);
        let added = added.map_or(0.0, |(reading, before)| (reading - before).max(0.0));
        if self.reading.is_some() {
            let (_, total) = self.past.latest().unwrap_or_default();
            self.past.push(now, total + added);
        }
        added
    }

    /// The total at a moment, if the counter is known.
    pub fn at(&self, time: f64) -> Option<f64> {
        let points = self.past.points();
        let next = points.partition_point(|point| point.0 < time);
        let to = points.get(next)?;
        Some(points[..next].last().map_or(to.1, |from| {
            from.1 + (to.1 - from.1) * (time - from.0) / (to.0 - from.0)
        }))
    }

    /// Drops what no rise from `time` on needs.
    pub fn forget_before(&mut self, time: f64) {
        self.past.forget_before(time);
    }
}
