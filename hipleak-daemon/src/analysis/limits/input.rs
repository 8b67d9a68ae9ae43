//! What a process has taken in, by which a model's load is told from a leak.

use serde::{Deserialize, Serialize};

use crate::analysis::thresholds::{CLEARLY, NEGLIGIBLE};

/// Running totals, in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Input {
    /// Of what it has read plus what it has mapped from files.
    #[serde(flatten)]
    files: Swings,
    /// Of the mapped part alone.
    mapped: Swings,
    pub received: u64,
}

/// The sums of the rises and of the falls of a figure.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Swings {
    #[serde(alias = "total")]
    up: u64,
    #[serde(alias = "unmapped")]
    down: u64,
}

impl Swings {
    fn observe(&mut self, reading: u64) {
        let last = self.up.saturating_sub(self.down);
        self.up = self.up.saturating_add(reading.saturating_sub(last));
        self.down = self.down.saturating_add(last.saturating_sub(reading));
    }
}

impl Input {
    pub fn observe(&mut self, files: u64, mapped: Option<u64>) {
        self.files.observe(files);
        self.mapped.observe(mapped.unwrap_or(0));
    }

    pub fn total(&self) -> u64 {
        self.files.up.saturating_add(self.received)
    }

    /// Whether what came in since `before` could have made a `gain`.
    pub fn explains(&self, before: &Self, gain: f64) -> bool {
        let since = |total: fn(&Self) -> u64| total(self).saturating_sub(total(before)) as f64;
        // Shards that are mapped and dropped between two samples hide most of their bytes, but
        // pages keep coming and going. Evicted pages only go.
        let turnover = since(|it| it.mapped.up).min(since(|it| it.mapped.down));
        // A load reads about as much as it keeps. A change of precision halves or doubles that.
        let input = since(Self::total);
        input < CLEARLY * gain && (CLEARLY * input >= gain || turnover >= NEGLIGIBLE * gain)
    }
}
