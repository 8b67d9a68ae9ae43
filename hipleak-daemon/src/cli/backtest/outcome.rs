//! What a backtest found. This is also its JSON.

use serde::Serialize;

use super::spool::StoredLabels;
use crate::analysis::alerts::{Alerts, whole_seconds};
use crate::analysis::tracker::Meter;
use crate::model::{Death, State, Unit};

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
    pub reason: String,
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
            reason: String::new(),
            final_state: State::Stable,
        }
    }

    /// Notes the verdict after a sample. Wording it is slow, so that waits for a change or the last.
    pub fn follow(&mut self, at: f64, meter: &Meter, is_last: bool) {
        let state = meter.state_in(self.unit);
        let is_news = self.samples == 0 || state != self.final_state;
        (self.samples, self.final_state) = (self.samples + 1, state);
        if self.first_leaking_at.is_none() && (is_news || is_last) {
            let verdict = meter.verdict_in(self.unit);
            (self.growth_per_second, self.reason) = (verdict.growth_per_second, verdict.reason);
            self.first_leaking_at = (state == State::Leaking).then(|| whole_seconds(at));
        }
    }
}
