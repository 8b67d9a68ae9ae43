//! Whether a count of objects, or of their bytes, leaks.
//!
//! A [`Detector`] calls a leak where a rise meets one of `thresholds::LEAKS`. `leak` then decides
//! when it is over, and `pool` knows what the runtimes keep for themselves.

mod detector;
mod leak;
mod pool;
#[cfg(test)]
mod tests;

pub use self::detector::{Context, Detector};
pub use self::pool::Pools;
