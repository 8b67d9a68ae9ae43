//! Judges a history. Pure: it has no clock, and its memory per series is bounded.
//!
//! Everything rests on the *floor*, the lowest value since some moment: what was there then and
//! has not been given back. `docs/verdict.md` explains the rules.
//!
//! - [`Trend`] says how fast the floor of any figure rises, for [`time_to_exhaustion`].
//! - [`Detector`] adds the verdict: `rule` calls a leak, and `leak` decides when it is over.
//! - [`gate`] judges one series of a short run.

mod detector;
mod floor;
pub mod gate;
mod history;
mod leak;
mod pool;
mod rise;
mod rule;
mod total;
mod trend;

pub use detector::{Context, Detector, Sample};
pub use trend::{Growth, Trend, time_to_exhaustion};

pub(crate) use self::leak::LEAST_LOAD;
pub(crate) use self::pool::Pools;
use crate::model::State;
pub use crate::model::{Sensitivity, Unit};

const MINUTE: f64 = 60.0;
const HOUR: f64 = 60.0 * MINUTE;
const DAY: f64 = 24.0 * HOUR;

/// What a history amounts to.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    /// Stable, growing or leaking.
    pub state: State,
    /// How fast the floor rises; zero where it does not.
    pub growth_per_second: f64,
    /// Why, in one sentence.
    pub reason: String,
}

/// Whether a number can be a time or a level. Sums of such numbers stay finite.
pub fn is_usable(number: f64) -> bool {
    number.abs() < 1e20
}

#[cfg(test)]
mod tests;
