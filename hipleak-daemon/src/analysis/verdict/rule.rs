//! When a rise is a leak: it is too large or too long for a warm-up, and it is not slowing.

use super::floor::Floor;
use super::rise::{Rise, SuffixMinima};
use super::trend::steps;
use super::{HOUR, MINUTE, Sensitivity, Unit};

const MIB: f64 = 1024.0 * 1024.0;

/// A flood is judged on four steps, so that samples 30 s apart show it within three minutes.
const FLOOD_STEPS: usize = 4;
/// The shortest of those steps, in seconds.
const FLOOD_STEP: f64 = 24.0;
/// A rise keeps up if its pace is at least this. A leak's is about 1, a square root's 0.8.
pub const STEADY_PACE: f64 = 0.92;
/// What is asked of a rise whose size leaves no doubt.
pub const LOOSE_PACE: f64 = 0.6;
/// What is asked of a rise whose bursts blur its pace.
const BURSTY_PACE: f64 = 0.5;
/// A rise is bursty if one step is faster than the one before by this share of its rate.
const BURSTY: f64 = 0.5;
/// A few objects always come unevenly, so bursts count only from this many hourly gains.
const BURSTY_GAIN: f64 = 4.0;
/// A window with less pace than this is mostly warm-up, and says nothing of what follows it.
const WARM_UP_PACE: f64 = 0.3;
/// The gain must be this many times the drift. A process is judged all day, so chance gets many
/// tries.
const DRIFT_MARGIN: f64 = 40.0;
/// The gain must be this many times the drawdown, of which noise and the slots hide a part.
const DRAWDOWN_MARGIN: f64 = 3.0;
/// Pauses between requests make steps up to this long uneven. Longer ones must be gradual.
const IDLE_PERIOD: f64 = 8.0 * MINUTE;

/// What a healthy process may do.
pub struct Rule {
    /// The most that it gains in a warm-up. A larger gain is a flood.
    pool: f64,
    /// The shortest step of any smaller rise. Five of them outlast a warm-up.
    warm_up_step: f64,
    /// The gain that makes a leak in an hour. Twice the time takes a quarter of it.
    gain_in_an_hour: f64,
    /// The least gain that makes a leak in any time.
    least_gain: f64,
    /// What the sensitivity multiplies every time and every gain by.
    patience: f64,
}

impl Rule {
    pub fn new(unit: Unit, sensitivity: Sensitivity) -> Self {
        let patience = match sensitivity {
            Sensitivity::Low => 2.0,
            Sensitivity::Normal => 1.0,
            Sensitivity::High => 0.5,
        };
        match unit {
            Unit::Objects => Self {
                // HIP's signal pool holds up to 65,000, and other objects come on top.
                pool: 100_000.0,
                warm_up_step: 4.0 * MINUTE,
                gain_in_an_hour: 360.0,
                least_gain: 50.0,
                patience,
            },
            Unit::Bytes => Self {
                // Weights may fill every GPU of a host, so only time tells them from a leak.
                pool: f64::INFINITY,
                warm_up_step: 6.0 * MINUTE,
                gain_in_an_hour: 360.0 * MIB,
                least_gain: 128.0 * MIB,
                patience,
            },
        }
    }

    /// A rise that is larger than any warm-up's.
    pub fn flood(&self, minima: &SuffixMinima, rises: &[Rise]) -> Option<Rise> {
        let shortest = FLOOD_STEP * self.patience;
        steps(shortest, 3.0 * shortest)
            .filter_map(|step| minima.rise(FLOOD_STEPS, step))
            .chain(rises.iter().copied().filter(|rise| rise.step >= shortest))
            .find(|rise| rise.firm_gain() >= self.pool * self.patience && rise.pace() >= LOOSE_PACE)
    }

    /// The rises that are longer than any warm-up's. `rises` come shortest first.
    pub fn creeps(&self, rises: &[Rise], floor: &Floor) -> impl Iterator<Item = Rise> {
        // Any curve looks straight from close by, so the middle of the whole rise is a yardstick.
        let whole = rises.iter().rfind(|rise| rise.pace() >= WARM_UP_PACE);
        let earlier_rate = whole.map_or(0.0, |whole| whole.thirds()[1]);
        rises.iter().copied().filter(move |rise| {
            rise.step >= self.warm_up_step * self.patience
                && rise.firm_gain() >= self.gain_needed(rise.span())
                && self.keeps_up(rise, earlier_rate)
                && !could_be_chance(rise, floor)
        })
    }

    fn keeps_up(&self, rise: &Rise, earlier_rate: f64) -> bool {
        let [.., last_rate] = rise.thirds();
        let pace = rise.pace().min(rise.rate().min(last_rate) / earlier_rate);
        let bursty =
            rise.burstiness() >= BURSTY && rise.gain() >= BURSTY_GAIN * self.gain_in_an_hour;
        pace >= if bursty { BURSTY_PACE } else { STEADY_PACE }
    }

    fn gain_needed(&self, span: f64) -> f64 {
        let hours = span / (HOUR * self.patience);
        (self.gain_in_an_hour / hours.powi(2)).max(self.least_gain) * self.patience
    }
}

/// Whether a few jumps, noise, a wandering load or a daily cycle could have made the rise.
fn could_be_chance(rise: &Rise, floor: &Floor) -> bool {
    (rise.step > IDLE_PERIOD && !rise.is_gradual())
        || rise.could_be_noise(floor.points())
        || rise.gain() < DRIFT_MARGIN * rise.drift(floor.points())
        || rise.gain() < DRAWDOWN_MARGIN * floor.drawdown()
}
