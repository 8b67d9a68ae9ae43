//! When a rise is a leak: it is too large or too long for a warm-up, and it is not slowing.

use super::floor::Floor;
use super::rise::{Rise, SuffixMinima};
use super::total::Total;
use super::trend::steps;
use super::{HOUR, MINUTE, Sensitivity, Unit};

const MIB: f64 = 1024.0 * 1024.0;

/// A flood is judged on four steps, so that samples 30 s apart show it within three minutes.
const FLOOD_STEPS: usize = 4;
/// The shortest of those steps, in seconds.
const FLOOD_STEP: f64 = 24.0;
/// The shortest step of a creep. Five of them outlast a warm-up.
const CREEP_STEP: f64 = 4.0 * MINUTE;
/// A rise keeps up if its pace is at least this. A leak's is about 1, a square root's 0.8.
const STEADY_PACE: f64 = 0.92;
/// What is asked of a rise whose size leaves no doubt, or whose bursts blur its pace.
pub const LOOSE_PACE: f64 = 0.6;
/// What is asked of a pace by CPU time, which an idle process uses too.
const WORK_PACE: f64 = 0.75;
/// A window with less pace than this is mostly warm-up, and says nothing of what follows it.
const WARM_UP_PACE: f64 = 0.3;
/// A rise is bursty if one step is faster than the one before by this share of its rate.
const BURSTY: f64 = 0.5;
/// The gain must be this many times the drift. A process is judged all day, so chance gets many
/// tries.
const DRIFT_MARGIN: f64 = 40.0;
/// The gain must be this many times the drawdown, of which noise and the slots hide a part.
const DRAWDOWN_MARGIN: f64 = 3.0;

/// The gains that make a leak.
struct Gains {
    /// More than any warm-up's.
    flood: f64,
    /// A few objects always come unevenly, so bursts excuse a lower pace only from here on.
    bursty: f64,
    /// Within an hour. Twice the time takes a quarter of it.
    creep: f64,
    /// In any time.
    least: f64,
}

/// HIP's signal rings hold up to 65,000, and healthy caches of kernels a few hundred.
const OBJECTS: Gains = Gains {
    flood: 100_000.0,
    bursty: 1440.0,
    creep: 200.0,
    least: 50.0,
};
/// Weights may fill every GPU of a host, so only time tells them from a leak.
const BYTES: Gains = Gains {
    flood: f64::INFINITY,
    bursty: 1440.0 * MIB,
    creep: 300.0 * MIB,
    least: 150.0 * MIB,
};

/// What a healthy process may do.
pub struct Rule {
    gains: Gains,
    /// What its runtime is known to keep.
    pool: f64,
    /// What the sensitivity multiplies every time and every gain by.
    patience: f64,
}

impl Rule {
    pub fn new(unit: Unit, sensitivity: Sensitivity, pool: f64) -> Self {
        Self {
            gains: match unit {
                Unit::Objects => OBJECTS,
                Unit::Bytes => BYTES,
            },
            pool,
            patience: match sensitivity {
                Sensitivity::Low => 2.0,
                Sensitivity::Normal => 1.0,
                Sensitivity::High => 0.5,
            },
        }
    }

    /// A rise that is larger than any warm-up's.
    pub fn flood(&self, minima: &SuffixMinima, rises: &[Rise]) -> Option<Rise> {
        let shortest = FLOOD_STEP * self.patience;
        steps(shortest, 3.0 * shortest)
            .filter_map(|step| minima.rise(FLOOD_STEPS, step))
            .chain(rises.iter().copied().filter(|rise| rise.step >= shortest))
            .find(|rise| self.has_gained(rise, self.gains.flood) && rise.pace() >= LOOSE_PACE)
    }

    /// The rises that are longer than any warm-up's. `rises` come shortest first.
    pub fn creeps(
        &self,
        rises: &[Rise],
        floor: &Floor,
        work: &Total,
    ) -> impl Iterator<Item = Rise> {
        let whole = rises.iter().rfind(|rise| rise.pace() >= WARM_UP_PACE);
        rises.iter().copied().filter(move |rise| {
            let hours = (rise.span() / (HOUR * self.patience)).max(1.0);
            let needed = (self.gains.creep / hours.powi(2)).max(self.gains.least);
            rise.step >= CREEP_STEP * self.patience
                && self.has_gained(rise, needed)
                && self.keeps_up(rise, whole.unwrap_or(rise), work)
                && !could_be_chance(rise, floor)
        })
    }

    fn has_gained(&self, rise: &Rise, needed: f64) -> bool {
        rise.gain() >= (needed * self.patience).max(self.pool) && rise.is_gradual()
    }

    fn keeps_up(&self, rise: &Rise, whole: &Rise, work: &Total) -> bool {
        let by_clock = pace(rise, whole);
        let bursty = rise.burstiness() >= BURSTY && rise.gain() >= self.gains.bursty;
        let load_explains = |(rise, whole)| {
            let by_work = pace(&rise, &whole);
            by_work >= WORK_PACE && by_clock <= WORK_PACE * by_work
        };
        // A cache whose filling is most of the work is straight by work too, but it only slows.
        let wanders = rise.burstiness() >= BURSTY / 2.0;
        by_clock >= if bursty { LOOSE_PACE } else { STEADY_PACE }
            || wanders && (rise.by_work(work).zip(whole.by_work(work))).is_some_and(load_explains)
    }
}

/// Any curve looks straight from close by, so the middle of the `whole` rise is a yardstick too.
fn pace(rise: &Rise, whole: &Rise) -> f64 {
    let ([.., last], [_, middle, _]) = (rise.thirds(), whole.thirds());
    rise.pace().min(rise.rate().min(last) / middle)
}

/// Whether noise, a wandering load or a daily cycle could have made the rise.
fn could_be_chance(rise: &Rise, floor: &Floor) -> bool {
    rise.could_be_noise(floor.points())
        || rise.gain() < DRIFT_MARGIN * rise.drift(floor.points())
        || rise.gain() < DRAWDOWN_MARGIN * floor.drawdown()
}
