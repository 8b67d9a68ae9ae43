//! `hipleak backtest`.
