//! Whether an amount rises steadily, and whether that is worth a page.
//!
//! The verdict waits out a warm-up, which a process that dies in minutes does not leave time for.
//! So this asks less of the curve, and counts only where a limit is near.

use serde::{Deserialize, Serialize};

/// The shortest rise, in seconds, and the shortest that is paged for.
const SHORTEST: f64 = 30.0;
const SHORTEST_PAGED: f64 = 60.0;
/// Each window is this much shorter than the last.
const WINDOW_RATIO: f64 = 1.1;
/// A window is cut into this many parts, and each sixth of it must have a tenth of the mean gain.
const PARTS: usize = 24;
const LEAST_SHARE: f64 = 0.1;
/// The gain must come in as many equal steps as this, which a model's shards do not.
const LEAST_STEPS: f64 = 11.0;
/// No load takes longer than this many seconds, so a longer rise may come in fewer steps.
const LONGEST_LOAD: f64 = 20.0 * 60.0;
const LEAST_SLOW_STEPS: f64 = 7.0;
/// A load reads about as much as it keeps: a change of precision halves or doubles it.
const INPUT_OF_A_LOAD: std::ops::Range<f64> = 0.4..2.5;
/// Shards that are mapped and dropped between two samples hide most of their input. So where this
/// much was seen to be dropped, little input is no evidence against a load.
const UNMAPPED_BY_A_LOAD: f64 = 0.05;
/// Nothing excuses a rise that leaves less than this share of its limit.
pub const RESERVE: f64 = 0.1;
/// The rate of the last third as a share of the mean. A cache that fills has less.
const LEAST_PACE: f64 = 0.8;
/// The share of the lost headroom that a process must have taken itself, as one of 16 workers has.
const LEAST_OWN_SHARE: f64 = 0.05;

/// One sample.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Mark {
    pub at: f64,
    pub amount: f64,
    /// The bytes that the process had read by then, and those of files that it had unmapped.
    pub input: f64,
    pub unmapped: f64,
    /// The headroom under its nearest limit.
    pub left: Option<f64>,
}

/// The samples that nothing later has undercut, oldest first, in less detail the older they are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Marks {
    marks: Vec<Mark>,
    /// The seconds between the last two samples.
    interval: f64,
}

/// A window, up to now, throughout which the floor rose in many small steps.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rise {
    /// The rate of its second half, so that a rise that speeds up is not underrated.
    pub per_second: f64,
    pub span: f64,
    pub gain: f64,
    /// Whether it came with about as much input.
    pub is_load: bool,
    pace: f64,
    /// How much headroom went meanwhile, to anyone.
    lost: f64,
}

impl Marks {
    pub fn push(&mut self, mark: Mark) {
        if let Some(&last) = self.marks.last() {
            let passed = mark.at - last.at;
            if passed < 0.0 || (self.interval > 0.0 && passed > 4.0 * self.interval.max(5.0)) {
                self.cut_gap(last, mark);
                // Should the samples have become rarer for good, this learns the new interval.
                self.interval = passed.clamp(self.interval, 4.0 * self.interval);
            } else {
                self.interval = passed;
            }
        }
        self.marks.truncate(
            self.marks
                .partition_point(|earlier| earlier.amount < mark.amount),
        );
        if self.marks.len().is_multiple_of(64) {
            let detail = 2.0 * PARTS as f64;
            self.marks
                .dedup_by(|later, kept| (later.at - kept.at) * detail < mark.at - later.at);
        }
        self.marks.push(mark);
    }

    /// An outage or a step of the clock is left out, and so is what was gained in it.
    fn cut_gap(&mut self, last: Mark, next: Mark) {
        let gain = (next.amount - last.amount).max(0.0);
        for mark in &mut self.marks {
            mark.at += next.at - last.at;
            mark.amount += gain;
            mark.input += next.input - last.input;
            mark.unmapped += next.unmapped - last.unmapped;
            mark.left = mark.left.map(|left| left - gain);
        }
    }

    /// How far the latest sample is above the lowest ever.
    pub fn gain(&self) -> f64 {
        match self.marks[..] {
            [first, .., last] => last.amount - first.amount,
            _ => 0.0,
        }
    }

    /// The steady rises, longest first.
    pub fn rises(&self) -> impl Iterator<Item = Rise> {
        let (longest, now) = match self.marks[..] {
            [first, _, _, _, _, _, .., last] => (last.at - first.at, last.at),
            _ => (0.0, 0.0),
        };
        std::iter::successors(Some(longest), |span| Some(span / WINDOW_RATIO))
            .take_while(|&span| span >= SHORTEST)
            .filter_map(move |span| self.rise(now, span))
    }

    fn rise(&self, now: f64, span: f64) -> Option<Rise> {
        // Half a part is left over, so that the last floor is no single sample.
        let floor = |part: usize| {
            let since = now - span * (1.0 - part as f64 / (PARTS as f64 + 0.5));
            self.marks[self
                .marks
                .partition_point(|mark| mark.at < since)
                .min(self.marks.len() - 1)]
        };
        let (first, last) = (floor(0), floor(PARTS));
        let gain = last.amount - first.amount;
        let sixth = |number: usize| {
            floor((number + 1) * PARTS / 6).amount - floor(number * PARTS / 6).amount
        };
        if gain <= 0.0
            || (0..6)
                .rev()
                .any(|number| sixth(number) < LEAST_SHARE * gain / 6.0)
        {
            return None;
        }
        let floors: [Mark; PARTS + 1] = std::array::from_fn(floor);
        // Of n equal steps this gives n, whatever small ones lie between them.
        let squares: f64 = floors
            .windows(2)
            .map(|pair| (pair[1].amount - pair[0].amount).powi(2))
            .sum();
        let needed = if span > LONGEST_LOAD {
            LEAST_SLOW_STEPS
        } else {
            LEAST_STEPS
        };
        // Rare samples cannot show many steps, but then most of them must have one.
        if gain * gain / squares < needed.min(0.75 * span / self.interval) {
            return None;
        }
        let rate_from =
            |part: usize| (last.amount - floors[part].amount) / (last.at - floors[part].at);
        let (input, unmapped) = (
            (last.input - first.input) / gain,
            (last.unmapped - first.unmapped) / gain,
        );
        let reads_as_much = input < INPUT_OF_A_LOAD.end
            && (input >= INPUT_OF_A_LOAD.start || unmapped >= UNMAPPED_BY_A_LOAD);
        let rise = Rise {
            per_second: rate_from(PARTS / 2),
            span,
            gain,
            is_load: span <= LONGEST_LOAD && reads_as_much,
            pace: rate_from(2 * PARTS / 3) / rate_from(0),
            lost: first
                .left
                .zip(last.left)
                .map_or(0.0, |(then, now)| then - now),
        };
        // Samples that share a time give no rate.
        (rise.per_second.is_finite() && rise.pace.is_finite()).then_some(rise)
    }
}

impl Rise {
    /// Whether it is the process's own doing, and will go on to the limit for all that can be seen.
    pub fn threatens(&self) -> bool {
        self.span >= SHORTEST_PAGED
            && self.pace >= LEAST_PACE
            && self.gain >= LEAST_OWN_SHARE * self.lost
    }

    /// Page when no more than so many seconds are left: as late as leaves a quarter of the whole
    /// time after Prometheus's delays, with a margin for a rise that speeds up.
    pub fn notice(&self) -> f64 {
        (0.6 * self.span + 90.0).min((0.45 * self.span).max(3600.0))
    }
}
