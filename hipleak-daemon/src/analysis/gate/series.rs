//! One series over a short run, judged once: from the end of its first quarter until teardown.

use crate::analysis::growth::{self, Growth, History, is_usable};
use crate::analysis::thresholds::{
    BLOCKS, CLEARLY, GATE, GATE_AFTER_WARM_UP, GATE_DOUBT, MATERIAL, NEGLIGIBLE,
};
use crate::model::{Point, State, Unit, Verdict};

/// One series over one run, in at most 16 KiB. The run lasts from the first sample to the last.
#[derive(Clone, Debug, Default)]
pub struct Recording(History<1024>);

/// What is known of a series beforehand.
#[derive(Clone, Copy)]
pub struct Bounds {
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
            least: GATE.objects,
            pool: 0.0,
            has_teardown: true,
        }
    }
}

/// What a run shows of one series.
pub struct Judgement {
    pub unit: Unit,
    /// Growing means that the run cannot tell.
    pub state: State,
    pub verdict: Verdict,
    pub growth: Option<Growth>,
    /// The slowest leak that would not have read as stable, in units a second.
    pub resolution: f64,
    /// How long a run would tell, where this one cannot.
    pub seconds_needed: Option<f64>,
}

impl Recording {
    /// Adds a sample, at seconds on any axis. One that is not a number is ignored.
    pub fn push(&mut self, at: f64, value: f64) {
        if is_usable(at) && is_usable(value) {
            self.0.push(at, value);
        }
    }

    /// The rate of a running total in the run's second half, short of its last moments. So neither
    /// a slow start nor the teardown passes for work.
    pub fn late_rate(&self) -> f64 {
        let points = self.0.filled();
        let (from, to) = (points.len() / 2, points.len() - points.len() / BLOCKS);
        match points[from..to] {
            [first, .., last] => (last.1 - first.1).max(0.0) / (last.0 - first.0).max(1.0),
            _ => 0.0,
        }
    }

    pub fn judge(&self, unit: Unit, bounds: Bounds) -> Judgement {
        let all = self.0.filled();
        let [first, last] = [all.first(), all.last()].map(|end| end.map_or(0.0, |end| end.0));
        let (length, start) = (last - first, first + MATERIAL * (last - first));
        let end = teardown(&all, start, last - length / CLEARLY)
            .filter(|_| bounds.has_teardown)
            .unwrap_or(last);
        let block = (end - start) / BLOCKS as f64;
        let window = |skipped: usize, rested: usize| {
            let until = all.partition_point(|point| point.0 <= end - block * rested as f64);
            let growth = growth::of_floor(&all[..until], start + block * skipped as f64)?;
            (growth.gain >= bounds.least).then_some(growth)
        };
        // A leak rises throughout, though the program may rest for a moment before its teardown.
        let is_leak = |it: &Growth| {
            it.meets(&GATE, unit) && it.span >= (1.0 - MATERIAL) * it.gain / it.per_second
        };
        let leak = (0..=2).find_map(|rested| window(0, rested).filter(is_leak));
        // A rise may have begun late. The tail of one that fades must be straight to count as that.
        let (doubt, latest) = if window(0, 0).is_some_and(|it| it.is_fading()) {
            (&GATE_AFTER_WARM_UP, BLOCKS / 2)
        } else {
            (&GATE_DOUBT, BLOCKS * 2 / 3)
        };
        let late = || {
            (0..=latest).find_map(|skipped| window(skipped, 0).filter(|it| it.meets(doubt, unit)))
        };
        // One that comes in bursts may be pausing at the end.
        let has_bursts = |it: &Growth| it.meets(&GATE_DOUBT, unit) && it.bursts >= MATERIAL;
        let pausing = || (1..=BLOCKS / 2).find_map(|rested| window(0, rested).filter(has_bursts));
        let growth = leak.or_else(late).or_else(pausing);
        let (state, verdict, seconds_needed) = match growth.map(|growth| growth.gain_in(unit)) {
            None => (State::Stable, Verdict::LevelRun, None),
            Some(gain) if gain.amount <= bounds.pool => {
                let needed = (bounds.pool / gain.per_second / (1.0 - MATERIAL)).max(2.0 * length);
                (
                    State::Growing,
                    Verdict::WithinPool(gain, bounds.pool),
                    Some(needed),
                )
            }
            Some(gain) if leak.is_some() => (State::Leaking, Verdict::LeakingRun(gain), None),
            // All of this run is then the warm-up of the longer one.
            Some(gain) => (
                State::Growing,
                Verdict::UnsettledRun(gain),
                Some(length / MATERIAL),
            ),
        };
        let judged =
            &all[all.partition_point(|it| it.0 < start)..all.partition_point(|it| it.0 <= end)];
        let hidden = if growth.is_some() {
            0.0
        } else {
            growth::unnoticed(judged)
        };
        let resolution = bounds.least.max(hidden) / (end - start).max(1.0);
        Judgement {
            unit,
            state,
            verdict,
            growth,
            resolution,
            seconds_needed,
        }
    }
}

/// When the final release began: the last moment at which the level was about as high as it got
/// after `earliest`. Without a release, that is the end of the run.
fn teardown(points: &[Point], start: f64, earliest: f64) -> Option<f64> {
    let since = |time| &points[points.partition_point(|point| point.0 < time)..];
    let base = since(start).first()?.1;
    // The lowest of three neighbours, so that a spike is not taken for the top.
    let lows = since(earliest)
        .windows(3)
        .map(|it| it[0].1.min(it[1].1).min(it[2].1));
    let top = lows.reduce(f64::max)?;
    let near_top = top - NEGLIGIBLE * (top - base).abs();
    Some(points.iter().rfind(|point| point.1 >= near_top)?.0)
}
