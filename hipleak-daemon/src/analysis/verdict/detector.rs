//! The verdict on one series.

use serde::{Deserialize, Serialize};

use super::leak::Leak;
use crate::analysis::growth::{Growth, Reading, Statistic, Timeline, Trend};
use crate::analysis::thresholds::{LEAKS, WARM_UP};
use crate::model::{Gain, Point, Sensitivity, State, Unit, Verdict};

/// What else is known at the moment of a reading.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context {
    /// The releases so far, in the series' unit, which tell a full ring from a leak that pauses.
    pub released: Option<f64>,
    /// How much a runtime is known to keep in a pool. No gain within that is a leak.
    pub pool: f64,
}

/// Judges the outstanding objects, or bytes, of one resource in one process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Detector {
    unit: Unit,
    trend: Trend,
    /// The releases so far, while the series rises or leaks.
    #[serde(default)]
    releases: Timeline<f64>,
    /// The latest leak, cleared or not. Boxed, because few series ever have one.
    leak: Option<Box<Leak>>,
}

impl Detector {
    pub fn new(unit: Unit) -> Self {
        Self {
            unit,
            trend: Trend::default(),
            releases: Timeline::default(),
            leak: None,
        }
    }

    /// Adds a sample. One that is not a number is ignored.
    pub fn observe(&mut self, reading: Reading, context: Context, sensitivity: Sensitivity) {
        let before = self.trend.latest();
        let Some(period) = self.trend.observe(reading, Statistic::Floor) else {
            return;
        };
        if self.trend.rises().is_empty() && self.open_leak().is_none() {
            self.releases = Timeline::default();
        } else if let Some(released) = context.released {
            self.releases.push(self.trend.now(), released);
        }
        let replaced = self.released_per_second(period.seconds).unwrap_or(0.0) * period.seconds
            - (before - reading.value).max(0.0);
        if let Some(leak) = &mut self.leak {
            let was_open = leak.cleared.is_none();
            leak.follow(&self.trend, period, replaced.max(0.0));
            if was_open && leak.cleared.is_some() {
                // Or a long window would call the same rise again.
                self.trend.forget();
            }
        }
        if self.open_leak().is_none() {
            let leaks = |rise: &&Growth| {
                LEAKS.iter().any(|threshold| rise.meets(&threshold.at(sensitivity), self.unit))
                    && rise.gain >= context.pool
                    // A flood is called whatever came before it.
                    && !(self.leak.as_ref()).is_some_and(|leak| rise.span >= WARM_UP && leak.excuses(rise))
            };
            if let Some(rise) = self.trend.rises().iter().rfind(leaks) {
                let churn = self.released_per_second(rise.span);
                self.leak = Some(Box::new(Leak::new(rise, &self.trend, churn)));
            }
        }
    }

    pub fn state(&self) -> State {
        match (self.open_leak(), self.trend.growth()) {
            (Some(_), _) => State::Leaking,
            (None, Some(_)) => State::Growing,
            (None, None) => State::Stable,
        }
    }

    /// The present growth. A leak that is between two of its moves keeps the last.
    pub fn growth(&self) -> Option<Growth> {
        self.trend.growth().or_else(|| self.open_leak()?.growth())
    }

    /// The longest rise, however uneven.
    pub fn longest_rise(&self) -> Option<Growth> {
        self.trend.rises().last().copied().or_else(|| self.growth())
    }

    pub fn verdict(&self) -> Verdict {
        let (unit, growth) = (self.unit, self.growth());
        let Some(leak) = self.open_leak() else {
            let cleared = self.leak.as_ref().and_then(|leak| leak.cleared);
            let growing = growth.map(|growth| Verdict::Growing(growth.gain_in(unit)));
            return growing
                .or(cleared.map(Verdict::Cleared))
                .unwrap_or(Verdict::Level);
        };
        let per_second = growth.map_or(0.0, |growth| growth.per_second);
        let gain = Gain {
            unit,
            amount: leak.gain(),
            seconds: leak.span,
            per_second,
        };
        match growth {
            Some(_) => Verdict::Leaking(gain),
            None => Verdict::Resting(gain, leak.flat.seconds),
        }
    }

    /// Moves the whole past by `delta`, so that a corrected level is no step.
    pub fn shift(&mut self, delta: f64) {
        self.trend.shift(delta);
        if let Some(leak) = &mut self.leak {
            leak.shift(delta);
        }
    }

    pub fn history(&self) -> &[Point] {
        self.trend.history()
    }

    fn open_leak(&self) -> Option<&Leak> {
        self.leak.as_deref().filter(|leak| leak.cleared.is_none())
    }

    fn released_per_second(&self, seconds: f64) -> Option<f64> {
        let (first, last, seconds) = self.releases.over(seconds)?;
        // The counter begins again when hipleak does.
        Some((last - first).max(0.0) / seconds)
    }
}
