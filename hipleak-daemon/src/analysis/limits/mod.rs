//! When an amount will reach a limit, and whether that warns or pages.
//!
//! An [`Amount`] keeps its own past. `sharing` says how much [`Room`] it has beside its neighbours,
//! and `alarm` when that is little enough to say so.

mod alarm;
mod amount;
mod input;
mod sharing;

pub use self::amount::{Amount, Circumstances};
pub use self::input::Input;
pub use self::sharing::{Claim, Room, rooms};
