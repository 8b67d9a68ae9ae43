//! When a rise is a leak: it is too large or too long for a warm-up, and it is not slowing.

use serde::{Deserialize, Serialize};

use super::rise::{Footholds, Rise};
use super::trend::steps;
use super::{HOUR, MINUTE, Unit};
use crate::snapshot::Point;

const MIB: f64 = 1024.0 * 1024.0;

/// A flood is judged on four steps, so that samples 30 s apart show it within three minutes.
const FLOOD_STEPS: usize = 4;
/// The shortest of those steps, in seconds: with the settling one, two minutes.
const FLOOD_STEP: f64 = 24.0;
/// A rise keeps up if its pace is at least this. A square root's is 0.8 and a logarithm's 0.6.
const STEADY_PACE: f64 = 0.88;
/// What is asked of a rise whose size leaves no doubt, or whose bursts blur its pace.
pub const LOOSE_PACE: f64 = 0.6;

/// How much evidence a leak needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Sensitivity {
    /// Twice the time and twice the gain: for warm-ups of up to 40 minutes
    Low,
    /// Allows for warm-ups of up to 20 minutes
    #[default]
    Normal,
    /// Half the time and half the gain: for test machines
    High,
}

/// The size of a rise that was called a leak and then given back.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Swing {
    pub gain: f64,
    pub span: f64,
}

/// What a healthy process may do.
pub struct Rule {
    /// The most that it gains in a warm-up. A larger gain is a flood.
    pool: f64,
    /// The shortest step of any smaller rise. Five of them outlast a warm-up.
    warm_up_step: f64,
    /// The gain that makes a leak in `hour`. Twice the time takes a quarter of it.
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
                // HIP's signal pools hold up to 65,000 per GPU.
                pool: 65_536.0,
                warm_up_step: 4.0 * MINUTE,
                gain_in_an_hour: 360.0,
                least_gain: 32.0,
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
    pub fn flood(&self, footholds: &Footholds, rises: &[Rise]) -> Option<Rise> {
        let shortest = FLOOD_STEP * self.patience;
        steps(shortest, 3.0 * shortest)
            .filter_map(|step| footholds.rise(FLOOD_STEPS, step))
            .chain(rises.iter().copied().filter(|rise| rise.step >= shortest))
            .find(|rise| rise.gain() >= self.pool * self.patience && rise.pace() >= LOOSE_PACE)
    }

    /// A rise that is longer than any warm-up's. `rises` come shortest first.
    pub fn creep(&self, rises: &[Rise], points: &[Point], given_back: Swing) -> Option<Rise> {
        // Any curve looks straight from close by, so the middle of the whole rise is a yardstick.
        let earlier_rate = rises.last()?.rate_between(2, 4);
        rises.iter().copied().find(|rise| {
            rise.step >= self.warm_up_step * self.patience
                && rise.gain() >= self.gain_needed(rise.span())
                && (rise.gain() > 2.0 * given_back.gain || rise.span() > 2.0 * given_back.span)
                && rise.pace() >= (STEADY_PACE - rise.burstiness() / 2.0).max(LOOSE_PACE)
                && rise.rate() >= STEADY_PACE * earlier_rate
                && !rise.could_be_drift(points)
        })
    }

    fn gain_needed(&self, span: f64) -> f64 {
        let hours = span / (HOUR * self.patience);
        (self.gain_in_an_hour / hours.powi(2)).max(self.least_gain) * self.patience
    }
}
