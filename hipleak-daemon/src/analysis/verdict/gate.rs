//! The rule of `hipleak run`: a leak is a floor that rises steadily from the end of the run's
//! first quarter until teardown.

use super::history::History;
use super::rise::{LAST_PART, Rise, STEPS, SuffixMinima};
use super::rule::{LOOSE_PACE, STEADY_PACE};
use super::{Unit, Verdict, is_usable};
use crate::model::{Point, State};
use crate::text::duration;

/// A shorter run is inconclusive.
pub const SHORTEST_RUN: std::time::Duration = std::time::Duration::from_secs(10);

/// The share of a run that is left to its warm-up.
const WARM_UP: f64 = 0.25;
/// A rise that has begun by this share of a run may be a leak after a long warm-up.
const LATE_START: f64 = 0.6;
/// The largest share of a run that its final release may take.
const TEARDOWN: f64 = 1.0 / 3.0;
/// The share of a run for which the floor may rest before teardown.
const SETTLE: f64 = 0.1;
/// It may always rest for this many seconds.
const SHORT_SETTLE: f64 = 1.5;
/// The gain must be this many times the drift. A run is judged once, so chance gets one try.
const DRIFT_MARGIN: f64 = 15.0;

/// One series over one run, in at most 16 KiB. The run lasts from the first sample to the last.
#[derive(Clone, Debug, Default)]
pub struct Recording(History<1024>);

impl Recording {
    /// Adds a sample, at seconds on any axis. One that is not a number is ignored.
    pub fn push(&mut self, at: f64, value: f64) {
        if is_usable(at) && is_usable(value) {
            self.0.push(at, value);
        }
    }

    /// Growing means that the run is too short to tell. The caller sets runs under [`SHORTEST_RUN`] aside.
    pub fn judge(&self, unit: Unit) -> Verdict {
        let late_rise = || self.steady_rise(LATE_START, STEADY_PACE);
        match self.steady_rise(WARM_UP, LOOSE_PACE) {
            Some(rise) => Verdict {
                state: State::Leaking,
                growth_per_second: rise.rate(),
                reason: format!(
                    "The floor rose steadily from the end of the run's first quarter until \
                     teardown, by {} in {} ({}).",
                    unit.amount(rise.gain()),
                    duration(rise.span()),
                    unit.rate(rise.rate())
                ),
            },
            None if let Some(rise) = late_rise() => Verdict {
                state: State::Growing,
                growth_per_second: rise.rate(),
                reason: format!(
                    "The floor began to rise after the run's first quarter, and was still rising \
                     at teardown ({}).",
                    unit.rate(rise.rate())
                ),
            },
            None => Verdict {
                state: State::Stable,
                growth_per_second: 0.0,
                reason: "The floor did not rise steadily after the run's first quarter.".to_owned(),
            },
        }
    }

    fn steady_rise(&self, warm_up: f64, pace: f64) -> Option<Rise> {
        let points = self.0.points();
        let (first, last) = (points.first()?.0, points.last()?.0);
        let length = last - first;
        let start = first + warm_up * length;
        let teardown = teardown(points, start, last - TEARDOWN * length)?;
        let settle = (SETTLE * length).max(SHORT_SETTLE);
        [0.0, 0.25, 0.5, 0.75, 1.0].into_iter().find_map(|share| {
            let until = &points[..points.partition_point(|p| p.0 <= teardown - share * settle)];
            let step = (until.last()?.0 - start) / (STEPS as f64 + LAST_PART);
            SuffixMinima::of(until).rise(STEPS, step).filter(|rise| {
                rise.is_gradual()
                    && rise.pace() >= pace
                    && rise.gain() >= DRIFT_MARGIN * rise.drift(until)
            })
        })
    }
}

/// When the final release began: the last moment at which the level was about as high as it
/// got after `earliest`. Without a release, that is the end of the run.
fn teardown(points: &[Point], start: f64, earliest: f64) -> Option<f64> {
    let since = |time| &points[points.partition_point(|point| point.0 < time)..];
    let base = since(start).first()?.1;
    // The lowest of three neighbours, so that a spike is not taken for the top.
    let top = since(earliest)
        .windows(3)
        .map(|three| three[0].1.min(three[1].1).min(three[2].1))
        .reduce(f64::max)?;
    let near_top = top - 0.05 * (top - base).abs();
    let high = points.iter().rfind(|point| point.1 >= near_top)?;
    Some(high.0)
}
