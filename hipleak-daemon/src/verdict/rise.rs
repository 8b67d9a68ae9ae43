//! Whether the floor rose throughout a window, and in what manner.

use crate::snapshot::Point;

/// A sustained rise has this many steps. One-time allocations rarely fall into six in a row.
pub const STEPS: usize = 6;
/// A step counts if it gains this share of the mean step, which noise beside a jump does not.
pub const LEAST_SHARE: f64 = 0.2;
/// A pause shorter than this many seconds is not the end of a rise.
const SHORT_PAUSE: f64 = 30.0;

/// The points that nothing later has undercut, oldest first. Their values rise strictly.
pub struct Footholds(Vec<Point>);

impl Footholds {
    pub fn of(points: &[Point]) -> Self {
        let mut lowest = f64::INFINITY;
        let mut footholds = points.to_vec();
        footholds.reverse();
        footholds.retain(|&(_, value)| {
            let undercuts = value < lowest;
            lowest = lowest.min(value);
            undercuts
        });
        footholds.reverse();
        Self(footholds)
    }

    /// Seconds from the first to the last.
    pub fn span(&self) -> f64 {
        match self.0[..] {
            [first, .., last] => last.0 - first.0,
            _ => 0.0,
        }
    }

    /// Cuts the end of the series into `steps + 1` parts of `step` seconds, and returns their
    /// floors if each is clearly above the one before.
    pub fn rise(&self, steps: usize, step: f64) -> Option<Rise> {
        let &latest = self.0.get(steps..)?.last()?;
        let mut floors = [latest; STEPS + 1];
        let mut earlier = &self.0[..];
        for (back, floor) in floors[..=steps].iter_mut().rev().enumerate() {
            let start = latest.0 - step * (back + 1) as f64;
            let part;
            (earlier, part) = earlier.split_at(earlier.partition_point(|point| point.0 <= start));
            *floor = *part.first()?;
        }
        let rise = Rise {
            floors,
            steps,
            step,
            latest,
        };
        let least = LEAST_SHARE * rise.gain() / steps as f64;
        let mut pairs = rise.floors().windows(2);
        pairs
            .all(|pair| pair[1].1 - pair[0].1 >= least)
            .then_some(rise)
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
    fn floors(&self) -> &[Point] {
        &self.floors[..=self.steps]
    }

    pub fn start(&self) -> Point {
        self.floors[0]
    }

    pub fn gain(&self) -> f64 {
        self.floors[self.steps].1 - self.floors[0].1
    }

    /// The seconds that the gain took.
    pub fn span(&self) -> f64 {
        self.floors[self.steps].0 - self.floors[0].0
    }

    pub fn rate(&self) -> f64 {
        self.rate_between(0, self.steps)
    }

    /// The rate from the floor of one part to that of a later one.
    pub fn rate_between(&self, from: usize, to: usize) -> f64 {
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

    /// Whether the latest sample has fallen behind the rise by far more than its floors ever did.
    pub fn has_stopped(&self) -> bool {
        let settled = self.steps - 1;
        let (start, rate) = (self.start(), self.rate_between(0, settled));
        let behind = |&(at, value): &Point| start.1 + rate * (at - start.0) - value;
        let scatter = self.floors[1..settled].iter().map(behind).map(f64::abs);
        behind(&self.latest) > 3.0 * scatter.fold(0.0, f64::max) + rate * SHORT_PAUSE
    }

    /// Whether a floor that drifts both ways could have made this rise by chance.
    ///
    /// Drift shows as two falls in a row, in quarter steps, in this window or the one before. A
    /// collection or an unload is a single fall and does not count.
    pub fn could_be_drift(&self, points: &[Point]) -> bool {
        /// A random walk hardly ever gains this many times its worst pair of falls.
        const MARGIN: f64 = 30.0;
        let age = |point: &Point| self.latest.0 - point.0;
        let memory = 2.0 * self.step * (self.steps + 1) as f64;
        let recent = &points[points.partition_point(|point| age(point) > memory)..];
        let quarter = |point: &Point| (4.0 * age(point) / self.step).floor();
        let lows: Vec<f64> = recent
            .chunk_by(|a, b| quarter(a) <= quarter(b))
            .map(|chunk| chunk.iter().fold(f64::INFINITY, |low, p| low.min(p.1)))
            .collect();
        lows.windows(3)
            .any(|low| MARGIN * (low[0] - low[1]).min(low[1] - low[2]) > self.gain())
    }
}
