//! Renders a snapshot: metrics, pages, reports and the terminal.

mod caveats;
#[cfg(test)]
pub(crate) mod fixtures;
mod html;
pub mod metrics;
mod overview;
pub mod page;
mod plot;
mod words;

pub use words::workload_name;

/// The version of hipleak.
const VERSION: &str = env!("CARGO_PKG_VERSION");
