//! What a backtest found. This is also its JSON.

use serde::Serialize;

use super::alerts::{Alerts, whole_seconds};
use super::spool::StoredLabels;
use crate::analysis::tracker::Meter;
use crate::model::{Death, Finding, State, Unit, Verdict};

/// What became of every series, in the order of the input.
#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    pub series: Vec<Judged>,
    pub processes: Vec<Alerted>,
    pub skipped: Vec<Skipped>,
    /// What the server said about its own reply, such as that it is partial.
    pub warnings: Vec<String>,
    /// What else to know about the input, such as that it was cut short.
    pub notes: Vec<String>,
}

/// The verdict on one series.
#[derive(Debug, Serialize)]
pub struct Judged {
    pub labels: StoredLabels,
    pub unit: Unit,
    /// The samples that were judged.
    pub samples: usize,
    /// Those that were NaN or infinite, or repeated a time.
    pub ignored_samples: usize,
    /// When it was first called leaking, in whole Unix seconds.
    pub first_leaking_at: Option<u64>,
    /// The rate at that moment, else at the last sample.
    pub growth_per_second: f64,
    /// The reason at that moment, else at the last sample.
    pub reason: Finding<Verdict>,
    /// The state at the last sample.
    pub final_state: State,
}

/// What the shipped rules would have done about one process.
#[derive(Debug, Serialize)]
pub struct Alerted {
    pub labels: StoredLabels,
    #[serde(flatten)]
    pub alerts: Alerts,
    /// Why it died, if a recording shows that it died of growth.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub death: Option<Death>,
}

/// A series that cannot be judged.
#[derive(Debug, Serialize)]
pub struct Skipped {
    pub labels: StoredLabels,
    pub reason: &'static str,
}

impl Judged {
    pub fn new(labels: StoredLabels, unit: Unit) -> Self {
        Self {
            labels,
            unit,
            samples: 0,
            ignored_samples: 0,
            first_leaking_at: None,
            growth_per_second: 0.0,
            reason: Finding::default(),
            final_state: State::Stable,
        }
    }

    /// Notes the verdict after a sample.
    pub fn follow(&mut self, at: f64, meter: &Meter) {
        (self.samples, self.final_state) = (self.samples + 1, meter.state_in(self.unit));
        if self.first_leaking_at.is_none() {
            self.growth_per_second = meter.growth_in(self.unit).map_or(0.0, |it| it.per_second);
            self.reason = Finding::Typed(meter.verdict_in(self.unit));
            self.first_leaking_at = (self.final_state == State::Leaking).then(|| whole_seconds(at));
        }
    }
}
