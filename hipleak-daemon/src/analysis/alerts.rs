//! When the shipped alert rules would first fire for a process. A test holds these against them.

use serde::Serialize;

use super::tracker::Tracked;
use crate::model::State;

/// `HipleakExhaustionSoon` for a leaker: a forecast of under so many seconds, for so long.
const SOON: (f64, f64) = (3600.0, 60.0);
/// The same of `HipleakLimitApproaching`.
const APPROACHING: (f64, f64) = (4.0 * 3600.0, 1800.0);

/// Times are whole Unix seconds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Alerts {
    pub first_warning_at: Option<u64>,
    pub first_critical_at: Option<u64>,
    #[serde(skip)]
    pending_since: [Option<f64>; 2],
}

impl Alerts {
    /// Evaluates the rules after a sample.
    pub fn evaluate(&mut self, at: f64, process: &Tracked) {
        let leaking = process.state() == State::Leaking;
        let left = process
            .forecasts
            .first()
            .map_or(f64::INFINITY, |next| next.seconds);
        let fires = |since: &mut Option<f64>, applies: bool, (under, wait): (f64, f64)| {
            *since = (applies && left < under).then(|| since.unwrap_or(at));
            since.is_some_and(|since| at - since >= wait)
        };
        let [soon, approaching] = &mut self.pending_since;
        let critical = fires(soon, leaking, SOON) || process.critical.limit.is_some();
        let warning = fires(approaching, !leaking && !critical, APPROACHING) || leaking;
        self.first_warning_at = self.first_warning_at.or(warning.then(|| whole_seconds(at)));
        self.first_critical_at = self
            .first_critical_at
            .or(critical.then(|| whole_seconds(at)));
    }

    /// A death of growth warns, and one more in a row is a crash loop.
    pub fn died(&mut self, at: f64, earlier_deaths: u32) {
        let first = if earlier_deaths == 0 {
            &mut self.first_warning_at
        } else {
            &mut self.first_critical_at
        };
        first.get_or_insert(whole_seconds(at));
    }

    /// Takes the earlier of each time.
    pub fn merge(&mut self, other: Self) {
        let earlier = |a: Option<u64>, b| a.into_iter().chain(b).min();
        self.first_warning_at = earlier(self.first_warning_at, other.first_warning_at);
        self.first_critical_at = earlier(self.first_critical_at, other.first_critical_at);
    }
}

pub fn whole_seconds(at: f64) -> u64 {
    std::time::Duration::try_from_secs_f64(at)
        .unwrap_or_default()
        .as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn these_are_the_shipped_rules() {
        let rules = include_str!("../../../dashboards/alerts.yml");
        let rule = |name: &str| {
            rules
                .split("- alert: ")
                .find(|rule| rule.starts_with(name))
                .unwrap()
        };
        let soon = format!(
            "hipleak_exhaustion_seconds offset {}m < {}",
            SOON.1 / 60.0,
            SOON.0
        );
        assert!(rule("HipleakExhaustionSoon").contains(&soon));
        assert!(!rule("HipleakExhaustionSoon").contains(" for: "));
        let (under, wait) = (APPROACHING.0 / 3600.0, APPROACHING.1 / 60.0);
        assert!(rule("HipleakLimitApproaching").contains(&format!("< {under} * 3600")));
        assert!(rule("HipleakLimitApproaching").contains(&format!(" for: {wait}m")));
    }
}
