//! Seeded stand-ins for production: requests that come in bursts, and memory that dips and spikes.

use std::f64::consts::TAU;

use super::synthetic::Dice;
use crate::analysis::thresholds::{DAY, HOUR, MINUTE};

impl Dice {
    /// The work done by each of so many samples, as a share of all of it. Bursts of very different
    /// strength take turns with pauses, and about a third of the time is empty.
    pub fn bursty_work(&mut self, interval: f64, samples: usize) -> Vec<f64> {
        let (mut rate, mut left) = (0.0, 0.0);
        shares((0..samples).map(|_| {
            if left <= 0.0 {
                (rate, left) = if rate > 0.0 && self.between(0.0, 1.0) < 0.6 {
                    (0.0, self.exponential(35.0).min(3.0 * MINUTE))
                } else {
                    ((0.8 * self.normal()).exp(), self.exponential(40.0))
                };
            }
            left -= interval;
            rate * self.between(0.5, 1.5)
        }))
    }

    /// The same for a load that follows the day, and wanders from hour to hour.
    pub fn daily_work(&mut self, interval: f64, samples: usize) -> Vec<f64> {
        let (phase, swing) = (self.between(0.0, TAU), self.between(0.2, 0.9));
        let mut wander = self.walk(0.4, 2.0 * HOUR);
        let times = (0..samples).map(|index| index as f64 * interval);
        shares(times.map(|t| (1.0 + swing * (phase + TAU * t / DAY).sin()) * wander(t).exp()))
    }

    /// A server's memory, as a share of its limit. It sits near a half, dips while a model is
    /// swapped, and spikes with a large request.
    pub fn spiky_background(&mut self, samples: usize) -> Vec<f64> {
        let (usual, jitter) = (self.between(0.4, 0.55), self.scale(0.001, 0.02));
        let (dips, spikes) = (self.scale(0.002, 0.05), self.scale(0.005, 0.1));
        let (height, mut model) = (self.between(0.05, 0.3), 0.0);
        let level = |_| {
            if self.between(0.0, 1.0) < dips {
                model = self.between(-0.03, 0.03);
                return usual * self.between(0.3, 0.7);
            }
            let spike =
                f64::from(self.between(0.0, 1.0) < spikes) * height * self.between(0.3, 1.0);
            usual + model + spike + jitter * self.normal()
        };
        (0..samples).map(level).collect()
    }
}

fn shares(rates: impl Iterator<Item = f64>) -> Vec<f64> {
    let sums = rates.scan(0.0, |sum, rate| {
        *sum += rate;
        Some(*sum)
    });
    let sums: Vec<f64> = sums.collect();
    sums.iter().map(|sum| sum / sums[sums.len() - 1]).collect()
}
