//! The commands.

pub mod backtest;
pub mod report;
pub mod status;
