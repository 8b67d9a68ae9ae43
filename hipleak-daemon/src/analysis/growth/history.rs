//! A series' whole life in a few evenly spaced points.

use serde::{Deserialize, Serialize};

use crate::model::Point;

/// At most `MOST` points, oldest first, ending at the latest sample.
///
/// When it is full, the spacing doubles and the lower of two neighbours stays. A run of equal
/// values is kept as its two ends.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History<const MOST: usize> {
    points: Vec<Point>,
    /// Seconds per point; zero until it first fills.
    spacing: f64,
}

impl<const MOST: usize> History<MOST> {
    /// Adds a sample. If the clock went back, the past goes back with it.
    pub fn push(&mut self, at: f64, value: f64) {
        if let Some(&(last, _)) = self.points.last().filter(|last| at < last.0) {
            for (time, _) in &mut self.points {
                *time = (*time + at - last).min(at);
            }
        }
        let same = |point: &Point| point.1.total_cmp(&value).is_eq();
        if matches!(&self.points[..], [.., a, b] if same(a) && same(b)) {
            self.points.pop();
        }
        if self.points.len() >= MOST {
            self.thin();
        }
        self.points.push((at, value));
    }

    /// Keeps the first point and the lowest of each slot, widening the slots until that makes room.
    fn thin(&mut self) {
        let first = self.points.remove(0);
        let life = self.points.last().map_or(0.0, |last| last.0 - first.0);
        self.spacing = self.spacing.max(life / MOST as f64).max(1e-3);
        loop {
            let spacing = self.spacing;
            let slot = |point: &Point| ((point.0 - first.0) / spacing).floor();
            self.points.dedup_by(|later, kept| {
                let together = slot(later) <= slot(kept);
                if together && later.1 <= kept.1 {
                    *kept = *later;
                }
                together
            });
            if self.points.len() < MOST * 7 / 8 || !spacing.is_finite() {
                break;
            }
            self.spacing *= 2.0;
        }
        // Only damaged times leave it full.
        self.points.truncate(MOST * 7 / 8);
        self.points.insert(0, first);
    }

    pub fn points(&self) -> &[Point] {
        &self.points
    }

    /// The points, with each run of equal values filled in again.
    pub fn filled(&self) -> Vec<Point> {
        let gaps = self.points.windows(2).map(|pair| pair[1].0 - pair[0].0);
        let step = gaps
            .clone()
            .filter(|&gap| gap > 0.0)
            .fold(f64::MAX, f64::min);
        let life: f64 = gaps.sum();
        let step = step.clamp(life / MOST as f64, life / MOST.isqrt() as f64);
        let mut filled = Vec::<Point>::new();
        for &(at, value) in &self.points {
            if let Some(&(since, _)) = filled
                .last()
                .filter(|last| last.1.total_cmp(&value).is_eq())
            {
                let between = (1..MOST)
                    .map(|index| since + step * index as f64)
                    .take_while(|&it| it + step / 2.0 < at);
                filled.extend(between.map(|it| (it, value)));
            }
            filled.push((at, value));
        }
        filled
    }

    /// Moves every point up by `delta`.
    pub fn shift(&mut self, delta: f64) {
        for (_, value) in &mut self.points {
            *value += delta;
        }
    }
}
