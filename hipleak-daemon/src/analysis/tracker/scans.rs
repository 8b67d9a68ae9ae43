//! When to scan a process's signal pool.

use crate::model::observation::Scan;

const MOST_ATTEMPTS: u32 = 4;
/// Seconds between two attempts, and until one that is never answered is given up.
const BETWEEN_ATTEMPTS: f64 = 30.0;
const UNANSWERED: f64 = 300.0;
/// In a pause, scans follow each other after so many seconds, and read so many signals on average.
const BETWEEN_SCANS: f64 = 4.0;
const SIGNALS_A_SECOND: f64 = 200_000.0;
/// The runtime makes fewer signals than this for itself, which the probes rightly miss.
pub const RUNTIMES_OWN: f64 = 128.0;

/// The scans of one process.
#[derive(Default)]
pub struct Attempts {
    made: u32,
    not_before: f64,
    /// Why the last one cannot be trusted.
    pub failure: Option<String>,
}

impl Attempts {
    /// Whether to make one now, which it is not after too many of late.
    pub fn ask(&mut self, now: f64) -> bool {
        let may = self.made < MOST_ATTEMPTS && now >= self.not_before;
        if may {
            (self.made, self.not_before) = (self.made + 1, now + UNANSWERED);
        }
        may
    }

    pub fn are_untried(&self) -> bool {
        self.made == 0
    }

    pub fn settle(&mut self, outcome: Result<Scan, String>, now: f64) -> Option<Scan> {
        let rest = |scan: &Scan| (scan.live as f64 / SIGNALS_A_SECOND).max(BETWEEN_SCANS);
        self.not_before = now + outcome.as_ref().map_or(BETWEEN_ATTEMPTS, rest);
        self.failure = outcome.as_ref().err().cloned();
        if outcome.is_ok() {
            self.made = MOST_ATTEMPTS;
        }
        outcome.ok()
    }

    /// Allows new ones, since the counter has missed more.
    pub fn renew(&mut self) {
        self.made = 1;
    }
}
