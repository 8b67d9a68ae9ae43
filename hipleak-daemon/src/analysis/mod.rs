//! Draws the conclusions. Pure: it has no I/O, clock or thread, so a recording replays exactly.
//!
//! `growth` estimates how a series rises, and `thresholds` says what each decision asks of that.
//! The findings are typed values, which `output` puts into words.

pub(crate) mod caller;
pub(crate) mod diagnosis;
pub(crate) mod gate;
pub(crate) mod growth;
pub(crate) mod ledger;
pub(crate) mod level;
mod limits;
pub(crate) mod thresholds;
pub(crate) mod tracker;
mod verdict;
