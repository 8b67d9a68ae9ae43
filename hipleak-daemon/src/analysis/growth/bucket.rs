//! The samples of a stretch of time, summed up.

use serde::{Deserialize, Serialize, Serializer};

/// What stands for the level of several samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Statistic {
    /// The lowest, for counts. What is in flight only ever adds to what was never released.
    Floor,
    /// The mean, for memory. It dips when a model is swapped, and one dip would set the floor.
    Mean,
}

/// It is stored as an array. The first format had only the first two fields.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Bucket {
    /// When the series had its `level`.
    pub at: f64,
    pub level: f64,
    /// How far the samples reach on each side of that.
    #[serde(default)]
    above: f64,
    #[serde(default)]
    below: f64,
    /// The CPU seconds that the process had used by `at`.
    #[serde(default)]
    pub work: f64,
    #[serde(default)]
    samples: f64,
}

impl Serialize for Bucket {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            at,
            level,
            above,
            below,
            work,
            samples,
        } = *self;
        [at, level, above, below, work, samples].serialize(serializer)
    }
}

impl Bucket {
    pub fn new(at: f64, level: f64, work: f64) -> Self {
        Self {
            at,
            level,
            work,
            ..Self::default()
        }
    }

    pub fn high(&self) -> f64 {
        self.level + self.above
    }

    pub fn low(&self) -> f64 {
        self.level - self.below
    }

    pub fn samples(&self) -> f64 {
        self.samples.max(1.0)
    }

    /// Takes in the bucket that follows it.
    pub fn merge(&mut self, later: &Self, statistic: Statistic) {
        let (high, low) = (self.high().max(later.high()), self.low().min(later.low()));
        self.samples = self.samples() + later.samples();
        let weight = match statistic {
            // A floor keeps the time of its lowest sample, so rates are exact for stairs and sawteeth.
            Statistic::Floor => f64::from(later.level <= self.level),
            Statistic::Mean => later.samples() / self.samples,
        };
        self.at += weight * (later.at - self.at);
        self.work += weight * (later.work - self.work);
        self.level += weight * (later.level - self.level);
        (self.above, self.below) = (high - self.level, self.level - low);
    }
}

/// Merges the neighbours that are in the same slot.
pub fn merged(
    buckets: &[Bucket],
    statistic: Statistic,
    slot: impl Fn(&Bucket) -> f64,
) -> Vec<Bucket> {
    let (mut merged, mut current) = (Vec::<Bucket>::with_capacity(buckets.len()), f64::NAN);
    for bucket in buckets {
        let before = std::mem::replace(&mut current, slot(bucket));
        match merged.last_mut() {
            Some(last) if before.total_cmp(&current).is_eq() => last.merge(bucket, statistic),
            _ => merged.push(*bucket),
        }
    }
    merged
}
