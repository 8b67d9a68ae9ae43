//! Whether the floor rose throughout a window, and in what manner.

use super::total::Total;
use crate::model::Point;

/// A sustained rise has this many steps. One-time allocations rarely fall into six in a row.
pub const STEPS: usize = 6;
/// The latest floor is the lowest value of this share of a step.
pub const LAST_PART: f64 = 0.5;
/// A rise is gradual if every step has this share of the mean. Else a few jumps make it.
const GRADUAL_SHARE: f64 = 0.2;
/// A pause shorter than this many seconds is not the end of a rise.
const SHORT_PAUSE: f64 = 30.0;

/// The points that nothing later has undercut, oldest first. Their values rise strictly.
pub struct SuffixMinima(Vec<Point>);

impl SuffixMinima {
    pub fn of(points: &[Point]) -> Self {
        let mut minima: Vec<Point> = Vec::new();
        for &point in points.iter().rev() {
            if minima.last().is_none_or(|lowest| point.1 < lowest.1) {
                minima.push(point);
            }
        }
        minima.reverse();
        Self(minima)
    }

    /// The earliest moment at which a rise could have begun.
    pub fn start(&self) -> f64 {
        self.0.first().map_or(0.0, |first| first.0)
    }

    /// The longest step that a rise of [`STEPS`] could have.
    pub fn longest_step(&self) -> f64 {
        match self.0[..] {
            [first, .., last] if self.0.len() > STEPS => {
                (last.0 - first.0) / (STEPS as f64 - 1.0 + LAST_PART)
            }
            _ => 0.0,
        }
    }

    /// Cuts the end of the series into `steps` parts of `step` seconds and a shorter last one,
    /// and returns their floors if each is above the one before.
    pub fn rise(&self, steps: usize, step: f64) -> Option<Rise> {
        let &latest = self.0.last()?;
        let mut floors = [latest; STEPS + 1];
        let mut earlier = &self.0[..];
        for (back, floor) in floors[..=steps].iter_mut().rev().enumerate() {
            let start = latest.0 - step * (back as f64 + LAST_PART);
            let part;
            (earlier, part) = earlier.split_at(earlier.partition_point(|point| point.0 <= start));
            *floor = *part.first()?;
        }
        Some(Rise {
            floors,
            steps,
            step,
            latest,
        })
    }
}

/// A window throughout which the floor rose.
#[derive(Clone, Copy, Debug)]
pub struct Rise {
    /// The low point of each part. Rates run from one to another, which makes them exact for
    /// stairs and sawteeth however the parts cut them.
    floors: [Point; STEPS + 1],
    steps: usize,
    /// The length of a part, in seconds.
    pub step: f64,
    latest: Point,
}

impl Rise {
    /// The floor that it started from.
    pub fn base(&self) -> f64 {
        self.floors[0].1
    }

    pub fn gain(&self) -> f64 {
        self.floors[self.steps].1 - self.base()
    }

    /// Whether every step has a fair share of the gain.
    pub fn is_gradual(&self) -> bool {
        let least = GRADUAL_SHARE * self.gain() / self.steps as f64;
        let mut pairs = self.floors[..=self.steps].windows(2);
        pairs.all(|pair| pair[1].1 - pair[0].1 >= least)
    }

    /// The seconds that the gain took.
    pub fn span(&self) -> f64 {
        self.floors[self.steps].0 - self.floors[0].0
    }

    pub fn rate(&self) -> f64 {
        self.rate_between(0, self.steps)
    }

    /// How fast `total` grew meanwhile.
    pub fn rate_of(&self, total: &Total) -> Option<f64> {
        let [first, last] = [0, self.steps].map(|part| total.at(self.floors[part].0));
        Some((last? - first?) / self.span())
    }

    /// The same rise with work done in place of time, if there was work in each step.
    pub fn by_work(mut self, work: &Total) -> Option<Self> {
        for (at, _) in &mut self.floors {
            *at = work.at(*at)?;
        }
        let floors = &self.floors[..=self.steps];
        floors.is_sorted_by(|a, b| a.0 < b.0).then_some(self)
    }

    /// The rates of the first, the middle and the last two of six steps.
    pub fn thirds(&self) -> [f64; 3] {
        [0, 2, 4].map(|from| self.rate_between(from, from + 2))
    }

    /// The rate from the floor of one part to that of a later one.
    fn rate_between(&self, from: usize, to: usize) -> f64 {
        let (from, to) = (self.floors[from], self.floors[to]);
        (to.1 - from.1) / (to.0 - from.0)
    }

    /// The rate of the last two steps as a share of the best two before them: 1 for a straight
    /// line, less for a rise that slows.
    pub fn pace(&self) -> f64 {
        let last = self.steps - 2;
        let before = (0..=last - 2).map(|from| self.rate_between(from, from + 2));
        self.rate_between(last, self.steps) / before.fold(0.0, f64::max)
    }

    /// The largest speed-up from one step to the next, as a share of the rate. A cache that fills
    /// has none. The first step is left out, since the rise may have begun within it.
    pub fn burstiness(&self) -> f64 {
        let speed_up = |at| self.rate_between(at, at + 1) - self.rate_between(at - 1, at);
        (2..self.steps).map(speed_up).fold(0.0, f64::max) / self.rate()
    }

    /// How far a point lies below the line from the first floor to floor `to`.
    fn behind(&self, to: usize, (at, value): Point) -> f64 {
        self.base() + self.rate_between(0, to) * (at - self.floors[0].0) - value
    }

    /// How far the floors stray from that line.
    fn scatter(&self, to: usize) -> f64 {
        let between = self.floors[1..to].iter();
        between.fold(0.0, |most, &floor| self.behind(to, floor).abs().max(most))
    }

    /// Whether the latest sample has fallen behind the rise by far more than its floors ever did.
    pub fn has_stopped(&self) -> bool {
        let settled = self.steps - 1;
        self.behind(settled, self.latest) > 3.0 * self.scatter(settled) + self.rate() * SHORT_PAUSE
    }

    /// Whether the gain is within a few times what the level moves between two samples.
    ///
    /// Samples that beat against a sawtooth catch it ever further from its troughs, which looks
    /// like a rising floor of about that size.
    pub fn could_be_noise(&self, points: &[Point]) -> bool {
        /// Older points have been thinned.
        const PAIRS: usize = 13;
        let (start, large) = (self.floors[0].0, self.gain() / 6.0);
        let recent = points.windows(2).rev().take(PAIRS);
        let moves = recent.filter(|p| p[0].0 >= start && (p[1].1 - p[0].1).abs() > large);
        moves.count() > PAIRS / 3
    }

    /// How much the floor drifts both ways. A random walk gains a small multiple of this.
    ///
    /// A walk is crooked, and it often falls twice in a row. A leak may be either, from bursts or
    /// from noise, but hardly both. A collection or an unload is a single fall and does not count.
    pub fn drift(&self, points: &[Point]) -> f64 {
        /// Falls are looked for in this many windows, cut into eighths of a step.
        const WINDOWS: f64 = 3.0;
        let age = |point: &Point| self.latest.0 - point.0;
        let memory = WINDOWS * self.step * self.steps as f64;
        let recent = &points[points.partition_point(|point| age(point) > memory)..];
        let eighth = |point: &Point| (8.0 * age(point) / self.step).floor();
        let lows: Vec<f64> = recent
            .chunk_by(|a, b| eighth(a) <= eighth(b))
            .map(|chunk| chunk.iter().fold(f64::INFINITY, |low, p| low.min(p.1)))
            .collect();
        let falls = lows.windows(3).map(|l| (l[0] - l[1]).min(l[1] - l[2]));
        // Scaled up from an eighth of a step to about a whole one.
        (4.0 * falls.fold(0.0, f64::max)).min(self.scatter(self.steps))
    }
}
