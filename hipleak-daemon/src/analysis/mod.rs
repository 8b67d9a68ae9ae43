//! Draws the conclusions. Pure: it has no I/O, clock or thread, so a recording replays exactly.

pub(crate) mod caller;
pub(crate) mod ledger;
pub(crate) mod level;
pub mod verdict;
