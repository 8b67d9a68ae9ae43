//! One series over a short run, judged once: from the end of the first quarter until teardown.

use super::history::History;
use super::rise::{LAST_PART, STEPS, SuffixMinima};
use super::rule::LOOSE_PACE;
use super::{Unit, Verdict, is_usable};
use crate::model::{Point, State};
use crate::text::duration;

/// A shorter run is inconclusive.
pub const SHORTEST_RUN: std::time::Duration = std::time::Duration::from_secs(10);

/// The share of a run that is left to its warm-up.
pub(crate) const WARM_UP: f64 = 0.25;
/// The largest share of a run that its final release may take.
const TEARDOWN: f64 = 1.0 / 3.0;
/// The share of a run for which the floor may rest before teardown.
const SETTLE: f64 = 0.1;
/// It may always rest for this many seconds.
const SHORT_SETTLE: f64 = 1.5;
/// The gain must be this many times the drift. A run is judged once, so chance gets one try.
const DRIFT_MARGIN: f64 = 15.0;
/// The least gain that shows: one object for each step of a steady rise.
pub(crate) const LEAST_GAIN: f64 = STEPS as f64;
/// The share of a gain below which a part of the run has added nothing to it.
const NEGLIGIBLE: f64 = 0.04;
/// How many times as long to run, where a rise could be a warm-up.
const LONGER: f64 = 4.0;

/// One series over one run, in at most 16 KiB. The run lasts from the first sample to the last.
#[derive(Clone, Debug, Default)]
pub struct Recording(History<1024>);

/// What is known of a series beforehand.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    /// A smaller gain is none.
    pub least: f64,
    /// What a runtime may keep. A gain within that is no leak.
    pub pool: f64,
    /// Whether a fall at the end is the final release.
    pub has_teardown: bool,
}

impl Default for Bounds {
    fn default() -> Self {
        Self {
            least: LEAST_GAIN,
            pool: 0.0,
            has_teardown: true,
        }
    }
}

/// What a run shows of one series.
pub(crate) struct Finding {
    pub unit: Unit,
    /// Growing means that the run cannot tell.
    pub verdict: Verdict,
    /// The slowest leak that would not have read as stable, in units a second.
    pub resolution: f64,
    /// How long a run would tell, where this one cannot.
    pub seconds_needed: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// Level, or a few jumps, or a warm-up that is over or nearly so.
    Level,
    Steady,
    /// In jumps throughout, by a large share of the level.
    Stairs,
    /// In jumps, but few or small ones.
    Uneven,
    /// Still rising at the end, though not steadily throughout.
    Unfinished,
}

impl Recording {
    /// Adds a sample, at seconds on any axis. One that is not a number is ignored.
    pub fn push(&mut self, at: f64, value: f64) {
        if is_usable(at) && is_usable(value) {
            self.0.push(at, value);
        }
    }

    /// Growing means that the run cannot tell. The caller sets runs under [`SHORTEST_RUN`] aside.
    pub fn judge(&self, unit: Unit) -> Verdict {
        self.examine(unit, Bounds::default()).verdict
    }

    /// The rate of a running total in the run's second half, short of its last moments. So neither
    /// a slow start nor the teardown passes for work.
    pub(crate) fn late_rate(&self) -> f64 {
        let run = Window::of(self.0.points(), false);
        let total = |share: f64| {
            let earlier = run.until(run.end() - share * run.length).points;
            earlier.last().map_or(0.0, |last| last.1)
        };
        (total(SETTLE) - total(0.5)).max(0.0) / ((0.5 - SETTLE) * run.length).max(1.0)
    }

    /// [`Self::judge`] in full.
    pub(crate) fn examine(&self, unit: Unit, bounds: Bounds) -> Finding {
        let Bounds { least, pool, .. } = bounds;
        let window = Window::of(self.0.points(), bounds.has_teardown);
        let slots = Slots::of(&window.without_last_tooth(), least);
        let (shape, gain, span) = match window.steady_rise().filter(|rise| rise.0 >= least) {
            Some((gain, span)) => (Shape::Steady, gain, span),
            None => (slots.shape(), slots.gain(), slots.span),
        };
        let rate = if shape == Shape::Level {
            0.0
        } else {
            gain / span
        };
        let (amount, time, speed) = (unit.amount(gain), duration(span), unit.rate(rate));
        let rose = format!("by {amount} in {time} ({speed})");
        let longer = Some(LONGER * window.length);
        let throughout = "from the end of the run's first quarter until teardown";
        let (state, seconds_needed, reason) = match shape {
            Shape::Level => (
                State::Stable,
                None,
                "did not keep rising after the run's first quarter".to_owned(),
            ),
            _ if gain <= pool => (
                State::Growing,
                Some((pool / rate / (1.0 - WARM_UP)).max(2.0 * window.length)),
                format!(
                    "rose {rose}, within the {} that the runtime is known to keep",
                    unit.amount(pool)
                ),
            ),
            Shape::Steady => (
                State::Leaking,
                None,
                format!("rose steadily {throughout}, {rose}"),
            ),
            Shape::Stairs => (
                State::Leaking,
                None,
                format!("rose in jumps {throughout}, {rose}"),
            ),
            Shape::Uneven => (State::Growing, longer, format!("rose unevenly, {rose}")),
            Shape::Unfinished => (
                State::Growing,
                longer,
                format!("rose {rose}, and was still rising at teardown"),
            ),
        };
        Finding {
            unit,
            verdict: Verdict {
                state,
                growth_per_second: rate,
                reason: format!("The floor {reason}."),
            },
            resolution: slots.resolution(shape),
            seconds_needed,
        }
    }
}

/// A run up to its teardown.
struct Window<'a> {
    points: &'a [Point],
    /// The end of the warm-up.
    start: f64,
    /// That of the whole run.
    length: f64,
}

impl<'a> Window<'a> {
    fn of(points: &'a [Point], has_teardown: bool) -> Self {
        let [first, last] = [points.first(), points.last()].map(|end| end.map_or(0.0, |end| end.0));
        let length = last - first;
        let whole = Self {
            points,
            start: first + WARM_UP * length,
            length,
        };
        let teardown = whole
            .teardown(last - TEARDOWN * length)
            .filter(|_| has_teardown);
        whole.until(teardown.unwrap_or(last))
    }

    fn until(&self, end: f64) -> Self {
        Self {
            points: &self.points[..self.points.partition_point(|point| point.0 <= end)],
            ..*self
        }
    }

    fn since(&self, time: f64) -> &'a [Point] {
        &self.points[self.points.partition_point(|point| point.0 < time)..]
    }

    fn end(&self) -> f64 {
        self.points.last().map_or(self.start, |last| last.0)
    }

    /// When the final release began: the last moment at which the level was about as high as it
    /// got after `earliest`. Without a release, that is the end of the run.
    fn teardown(&self, earliest: f64) -> Option<f64> {
        let base = self.since(self.start).first()?.1;
        // The lowest of three neighbours, so that a spike is not taken for the top.
        let threes = self.since(earliest).windows(3);
        let top = threes.map(lowest).reduce(f64::max)?;
        let near_top = top - NEGLIGIBLE * (top - base).abs();
        Some(self.points.iter().rfind(|point| point.1 >= near_top)?.0)
    }

    /// The gain and the seconds of a rise that goes on evenly in each of six steps.
    fn steady_rise(&self) -> Option<(f64, f64)> {
        let settle = (SETTLE * self.length).max(SHORT_SETTLE);
        [0.0, 0.25, 0.5, 0.75, 1.0].into_iter().find_map(|share| {
            let busy = self.until(self.end() - share * settle);
            let step = (busy.end() - self.start) / (STEPS as f64 + LAST_PART);
            let rise = SuffixMinima::of(busy.points).rise(STEPS, step)?;
            let is_steady = rise.is_gradual()
                && rise.pace() >= LOOSE_PACE
                && rise.gain() >= DRIFT_MARGIN * rise.drift(busy.points);
            is_steady.then(|| (rise.gain(), rise.span()))
        })
    }

    /// Ends at the last trough of a sawtooth, if the climb since then only repeats the one before.
    fn without_last_tooth(&self) -> Self {
        let fall = |pair: &[Point]| pair[0].1 - pair[1].1;
        let pairs = || self.since(self.start).windows(2);
        let deepest = pairs().map(fall).fold(0.0, f64::max);
        let trough = || {
            let drop = pairs().rfind(|pair| 2.0 * fall(pair) > deepest)?;
            let climb = self.since(drop[1].0);
            let trough = climb.iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
            let before = self.until(drop[0].0).points;
            let is_low = |point: &&Point| point.1 <= trough.1 + deepest / 4.0;
            let tooth = self.until(drop[0].0).since(before.iter().rfind(is_low)?.0);
            let height = tooth.iter().fold(0.0, |top, p| (p.1 - trough.1).max(top));
            // Its pace follows the load. A spike takes no time, and is no tooth.
            let repeats = climb.last()?.1 - trough.1 <= 1.25 * height
                && self.end() - trough.0 <= 4.0 * (drop[0].0 - tooth.first()?.0);
            repeats.then_some(trough.0)
        };
        self.until(trough().unwrap_or(self.end()))
    }
}

fn lowest(points: &[Point]) -> f64 {
    points
        .iter()
        .fold(f64::INFINITY, |low, point| low.min(point.1))
}

/// What the floor gained in each of 6 to 24 equal parts of a window, of about two seconds or more.
struct Slots {
    base: f64,
    gains: Vec<f64>,
    span: f64,
    /// The least gain that stands out from the work in flight.
    least: f64,
}

impl Slots {
    fn of(window: &Window, least: f64) -> Self {
        let span = (window.end() - window.start).max(1.0);
        let count = 3
            * (2..=8_u32)
                .rfind(|third| f64::from(6 * third) <= span)
                .unwrap_or(2);
        let half = span / f64::from(2 * count + 1);
        let start = |halves: u32| window.start + half * f64::from(halves);
        let latest = window.points.last().map_or(0.0, |last| last.1);
        let floor = |slot: u32| lowest(window.since(start(2 * slot))).min(latest);
        // A run of equal values has only its ends, so a part takes in the point after it.
        let low = |part: u32| {
            let rest = window.since(start(part));
            let within = rest.partition_point(|point| point.0 < start(part + 1));
            lowest(&rest[..rest.len().min(within + 1)]).min(f64::MAX)
        };
        let mut falls: Vec<f64> = (0..2 * count)
            .map(|part| low(part) - low(part + 1))
            .collect();
        falls.sort_by(f64::total_cmp);
        Self {
            base: floor(0),
            gains: (0..count)
                .map(|slot| floor(slot + 1) - floor(slot))
                .collect(),
            span,
            // Noise makes every other low point fall, and the last one stand out by chance.
            least: least.max(12.0 * falls[falls.len() * 3 / 4]),
        }
    }

    fn gain(&self) -> f64 {
        self.gains.iter().sum()
    }

    fn thirds(&self) -> [&[f64]; 3] {
        let third = self.gains.len() / 3;
        [0, 1, 2].map(|index| &self.gains[index * third..][..third])
    }

    fn shape(&self) -> Shape {
        let gain = self.gain();
        if gain < self.least {
            return Shape::Level;
        }
        let small = NEGLIGIBLE * gain;
        let rises = |gains: &[f64]| gains.iter().filter(|&&slot| slot > small / 4.0).count();
        let before = [0.0].iter().chain(&self.gains);
        let jumps = (self.gains.iter().zip(before))
            .filter(|&(&slot, &before)| slot > small.max(2.0 * before))
            .count();
        let [first, middle, last] = self.thirds().map(|third| third.iter().sum::<f64>());
        let (many, end) = (rises(&self.gains) >= STEPS, self.thirds()[2]);
        let slows_smoothly = jumps <= 1 && first > middle && middle > last;
        let throughout = many && first.min(middle).min(last) >= small;
        let is_large = gain >= self.base / 3.0;
        // A warm-up keeps its pace or slows; it does not speed up again.
        let speed_ups = self.gains.windows(2).map(|two| (two[1] - two[0]).max(0.0));
        let surges = many && is_large && speed_ups.sum::<f64>() >= gain / 5.0;
        if throughout && !slows_smoothly && is_large {
            Shape::Stairs
        } else if surges || (jumps >= 3 && (many || gain >= self.base / 10.0)) {
            Shape::Uneven
        } else if rises(end) >= end.len().min(3) && last >= first / 4.0 {
            Shape::Unfinished
        } else {
            Shape::Level
        }
    }

    /// A leak can hide in the noise, and in the last gains of a floor that passes for level.
    fn resolution(&self, shape: Shape) -> f64 {
        let last = self.thirds()[2].iter().filter(|_| shape == Shape::Level);
        self.least.max(3.0 * last.sum::<f64>()) / self.span
    }
}
