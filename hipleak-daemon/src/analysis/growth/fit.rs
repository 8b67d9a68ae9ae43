//! Estimates the growth in one window, by the method of Theil and Sen.
//!
//! The window is cut into blocks, and the rate is the median of the rates between any two of them.
//! A spike, a dip or a jump changes too few of those to move it.

use super::Growth;
use super::bucket::{Bucket, Statistic, merged};
use crate::analysis::thresholds::{
    BLOCKS, CLEARLY, EVEN, MATERIAL, MIN_BLOCKS, NEGLIGIBLE, SHORTEST, TAIL,
};
use crate::model::Point;

/// An estimate, with the rates of its three thirds.
#[derive(Clone, Copy, Debug)]
pub struct Fit {
    pub growth: Growth,
    pub thirds: [f64; 3],
}

/// The growth in the last `seconds` of a series, if it rose clear of its noise and has not stopped.
/// Also the seconds for which that is not worth asking again.
pub fn window(
    buckets: &[Bucket],
    statistic: Statistic,
    now: f64,
    seconds: f64,
) -> (Option<Fit>, f64) {
    let last_before = buckets.iter().rposition(|it| now - it.at > seconds);
    let (earlier, recent) = buckets.split_at(last_before.map_or(0, |index| index + 1));
    let slot = |bucket: &Bucket| block_of((now - bucket.at) / seconds);
    let blocks = merged(recent, statistic, slot);
    // A window that is far from rising needs several new blocks before it can be.
    let (falls, rises) = shares_of_pairs(&blocks);
    let rest = seconds * ((1.0 - TAIL - rises) / 2.0).max(1.0 / BLOCKS as f64 / CLEARLY);
    let fit =
        (falls < rises * MATERIAL).then(|| fit(&blocks, earlier, recent, statistic, now, seconds));
    (fit.flatten(), rest)
}

fn fit(
    blocks: &[Bucket],
    earlier: &[Bucket],
    recent: &[Bucket],
    statistic: Statistic,
    now: f64,
    seconds: f64,
) -> Option<Fit> {
    let slot = |bucket: &Bucket| block_of((now - bucket.at) / seconds);
    let (first, last) = (*blocks.first()?, *blocks.last()?);
    if last.level <= first.level {
        return None;
    }
    let by_clock = Line::through(blocks, |block| block.at - now);
    let by_work = has_uneven_load(blocks).then(|| by_work(recent, statistic, now));
    let steadiness = |line: &Line| line.low / line.rate;
    let lines = by_clock.into_iter().chain(by_work.flatten());
    let line = lines.max_by(|a, b| steadiness(a).total_cmp(&steadiness(b)))?;
    if line.has_stopped() {
        return None;
    }

    let mut all = merged(earlier, statistic, slot);
    let highest_before = all.iter().map(|it| it.level).fold(f64::MIN, f64::max);
    let top_before = all.iter().map(Bucket::high).fold(f64::MIN, f64::max);
    all.extend(blocks);
    // Noise averages out with the square root of the samples.
    let samples: f64 = recent.iter().map(Bucket::samples).sum();
    let is_clear_of = |fall: f64| line.low * seconds * samples.sqrt() >= CLEARLY * fall;
    let (dip, gain, thirds) = (usual_dip(&all), line.rate * seconds, line.thirds());
    // An uneven rise is compared with the levels before it. An even one need only pass the peaks.
    let is_above_all_levels =
        last.level - highest_before >= gain / 2.0 && is_clear_of(deepest_fall(&all));
    let is_above_all_peaks =
        last.level - top_before >= NEGLIGIBLE * gain && steadiness(&line) >= EVEN;
    let growth = Growth {
        per_second: line.rate,
        low: line.low,
        high: line.high,
        span: now - onset(blocks)?.at,
        gain,
        pace: pace(thirds),
        speed_up: speed_up(thirds),
        bursts: line.bursts(),
        jump: largest_step(blocks) / (last.level - first.level),
        drift: gradual_fall(&all),
        is_moving: last.level - blocks.iter().nth_back(1)?.level >= MATERIAL * gain / BLOCKS as f64,
        is_new: is_above_all_levels || is_above_all_peaks,
        base: recent.last()?.level.max(last.level) - gain,
        peak: last.level + highest_spike(blocks),
        dip,
    };
    is_clear_of(dip).then_some(Fit { growth, thirds })
}

/// The growth of the floor of some points, from `since` to the last of them.
pub fn of_floor(points: &[Point], since: f64) -> Option<Growth> {
    let buckets: Vec<_> = (points.iter())
        .map(|&(at, level)| Bucket::new(at, level, 0.0))
        .collect();
    let now = points.last()?.0;
    Some(
        window(&buckets, Statistic::Floor, now, now - since)
            .0?
            .growth,
    )
}

/// The largest gain that could go unnoticed in the floor of some points: in its noise, or in the
/// last gains of a floor that passes for level.
pub fn unnoticed(points: &[Point]) -> f64 {
    let blocks = points.chunks(points.len().div_ceil(BLOCKS).max(1));
    let floors: Vec<_> = blocks
        .map(|it| it.iter().fold(f64::MAX, |low, point| low.min(point.1)))
        .collect();
    let mut falls: Vec<_> = floors
        .windows(2)
        .map(|pair| pair[0] - pair[1])
        .chain([0.0])
        .collect();
    let late = match floors[floors.len() * 2 / 3..] {
        [first, .., last] => last - first,
        _ => 0.0,
    };
    (BLOCKS as f64 * quantile(&mut falls, 1.0 - TAIL)).max(CLEARLY * late)
}

/// Which block, from the latest, holds what is this share of a window back.
#[expect(
    clippy::cast_possible_truncation,
    reason = "far faster than `ceil`, and it saturates"
)]
fn block_of(share: f64) -> f64 {
    f64::from((share * BLOCKS as f64).next_down() as i32)
}

/// The shares of all pairs of blocks in which the level falls, and in which it rises.
fn shares_of_pairs(blocks: &[Bucket]) -> (f64, f64) {
    let (mut falls, mut rises, mut pairs) = (0, 0, 0);
    for (index, to) in blocks.iter().enumerate() {
        for from in &blocks[..index] {
            falls += u32::from(to.level < from.level);
            rises += u32::from(to.level > from.level);
            pairs += 1;
        }
    }
    let share = |count| f64::from(count) / f64::from(pairs.max(1));
    (share(falls), share(rises))
}

/// Whether the load picks up now and then. One that only falls may be the filling of a cache
/// itself, which would look straight by work.
fn has_uneven_load(blocks: &[Bucket]) -> bool {
    let load = |pair: &[Bucket]| (pair[1].work - pair[0].work) / (pair[1].at - pair[0].at);
    let rises = blocks
        .windows(3)
        .map(|it| (load(&it[1..]) - load(it)).max(0.0));
    rises.sum::<f64>() > MATERIAL * blocks.windows(2).map(load).sum::<f64>() / BLOCKS as f64
}

/// The line through blocks of equal CPU time, which is counted in seconds at the mean load.
fn by_work(recent: &[Bucket], statistic: Statistic, now: f64) -> Option<Line> {
    let (first, last) = (recent.first()?, recent.last()?);
    let share = |bucket: &Bucket| (last.work - bucket.work) / (last.work - first.work);
    let blocks = merged(recent, statistic, |it| block_of(share(it)));
    Line::through(&blocks, |block| -share(block) * (now - first.at))
}

/// A rising line through some blocks.
struct Line {
    /// Each block's place on the axis, which is zero now, and its level.
    points: Vec<Point>,
    /// The highest sample of the last block.
    latest: f64,
    rate: f64,
    low: f64,
    high: f64,
}

impl Line {
    fn through(blocks: &[Bucket], place: impl Fn(&Bucket) -> f64) -> Option<Self> {
        if !(MIN_BLOCKS..=2 * BLOCKS).contains(&blocks.len()) {
            return None;
        }
        let points: Vec<Point> = blocks.iter().map(|it| (place(it), it.level)).collect();
        let mut rates = Vec::with_capacity(BLOCKS * BLOCKS / 2);
        for (index, from) in points.iter().enumerate() {
            rates.extend(points[index + 1..].iter().map(|to| rate(*from, *to)));
        }
        let low = Some(quantile(&mut rates, TAIL)).filter(|&low| low > 0.0)?;
        let high = Some(quantile(&mut rates, 1.0 - TAIL)).filter(|high| high.is_finite())?;
        Some(Self {
            points,
            latest: blocks.last()?.high(),
            rate: quantile(&mut rates, 0.5),
            low,
            high,
        })
    }

    /// The points at which the middle and the last third begin, and the last point.
    fn cuts(&self) -> [usize; 3] {
        let (last, third) = (self.points.len() - 1, self.points.len() / 3);
        let third = third.min((last - 1) / 2);
        [last - 2 * third, last - third, last]
    }

    fn thirds(&self) -> [f64; 3] {
        let [middle, late, last] = self.cuts();
        [(0, last - late), (middle, late), (late, last)]
            .map(|(from, to)| rate(self.points[from], self.points[to]))
    }

    /// What the speed-ups of the last two thirds add, as a share of the gain. A cache has none.
    fn bursts(&self) -> f64 {
        let [middle, _, last] = self.cuts();
        let speed_up = |it: &[Point]| {
            let width = (it[1].0 - it[0].0).min(it[2].0 - it[1].0);
            ((rate(it[1], it[2]) - rate(it[0], it[1])) * width).max(0.0)
        };
        let added: f64 = self.points[middle..].windows(3).map(speed_up).sum();
        added / (self.rate * (self.points[last].0 - self.points[middle].0))
    }

    /// Whether the series has fallen behind the line by clearly more than it did before.
    fn has_stopped(&self) -> bool {
        let [_, late, _] = self.cuts();
        let offsets = self.points[..=late]
            .iter()
            .map(|(at, level)| level - self.rate * at);
        let lowest = offsets.clone().fold(f64::MAX, f64::min);
        let scatter = offsets.fold(f64::MIN, f64::max) - lowest;
        lowest - self.latest > CLEARLY * scatter + self.rate * SHORTEST
    }
}

fn rate(from: Point, to: Point) -> f64 {
    (to.1 - from.1) / (to.0 - from.0).max(f64::EPSILON)
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "a share of a small length"
)]
fn quantile(values: &mut [f64], share: f64) -> f64 {
    let index = ((values.len() - 1) as f64 * share).round() as usize;
    *values.select_nth_unstable_by(index, f64::total_cmp).1
}

fn pace([early, middle, late]: [f64; 3]) -> f64 {
    let kept = |before: f64| (late / before.max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
    kept(middle).min(kept(early).sqrt())
}

fn speed_up([early, middle, late]: [f64; 3]) -> f64 {
    let factor = |before: f64, after: f64| if before > 0.0 { after / before } else { 1.0 };
    factor(early, middle).min(factor(middle, late))
}

/// The block from which the level rose. An early jump, such as a start-up's, does not lend its age
/// to a rise that began after a rest.
fn onset(blocks: &[Bucket]) -> Option<&Bucket> {
    let margin = NEGLIGIBLE * (blocks.last()?.level - blocks[0].level);
    let last_near =
        |start: &Bucket| (blocks.iter()).rposition(|it| it.level <= start.level + margin);
    blocks.get(last_near(&blocks[0])?.max(last_near(blocks.get(1)?)? - 1))
}

fn largest_step(blocks: &[Bucket]) -> f64 {
    let steps = blocks.windows(2).map(|pair| pair[1].level - pair[0].level);
    steps.fold(0.0, f64::max)
}

/// The most that a sample stood above the level of its own block and of the next.
fn highest_spike(blocks: &[Bucket]) -> f64 {
    let spike = |pair: &[Bucket]| pair[0].high() - pair[0].level.max(pair[1].level);
    blocks.windows(2).map(spike).fold(0.0, f64::max)
}

/// The largest fall from one block to the next that has happened more than once.
fn usual_dip(blocks: &[Bucket]) -> f64 {
    // A fall within a block shows on both sides of it, so that is the third largest.
    let mut largest = [0.0; 3];
    for pair in blocks.windows(2) {
        let mut dip = pair[0].high() - pair[1].low();
        for kept in &mut largest {
            (*kept, dip) = (dip.max(*kept), dip.min(*kept));
        }
    }
    largest[2]
}

/// The largest fall from any sample to a later one.
fn deepest_fall(blocks: &[Bucket]) -> f64 {
    let (mut top, mut deepest) = (f64::MIN, 0.0_f64);
    for block in blocks {
        deepest = deepest.max(top - block.low());
        top = top.max(block.high());
    }
    deepest
}

/// The largest fall of the level without its largest drop, which may be a collection or an unload.
fn gradual_fall(blocks: &[Bucket]) -> f64 {
    let (mut top, mut drop, mut largest) = (f64::MIN, 0.0_f64, 0.0_f64);
    for pair in blocks.windows(2) {
        if pair[0].level >= top {
            (top, drop) = (pair[0].level, 0.0);
        }
        drop = drop.max(pair[0].level - pair[1].level);
        largest = largest.max(top - pair[1].level - drop);
    }
    largest
}
