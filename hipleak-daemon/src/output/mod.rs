//! Renders a snapshot: metrics, pages, reports and the terminal.

mod caveats;
pub(crate) mod columns;
mod findings;
#[cfg(test)]
pub(crate) mod fixtures;
mod html;
pub(crate) mod list;
pub mod metrics;
mod overview;
pub mod page;
mod plot;
pub mod report;
pub(crate) mod run;
mod severity;
pub mod status;
pub(crate) mod words;

pub(crate) use severity::Severity;
pub use words::{time, workload_name};

/// The version of hipleak.
const VERSION: &str = env!("CARGO_PKG_VERSION");
