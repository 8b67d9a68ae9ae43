//! Draws the conclusions. Pure: it has no I/O, clock or thread, so a recording replays exactly.

pub(crate) mod alerts;
pub(crate) mod caller;
pub(crate) mod diagnosis;
mod forecast;
pub(crate) mod gate;
pub(crate) mod ledger;
pub(crate) mod level;
mod steady;
pub(crate) mod tracker;
pub mod verdict;
