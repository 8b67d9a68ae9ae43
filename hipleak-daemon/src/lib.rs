//! Finds GPU runtime leaks with eBPF. `docs/architecture.md` shows how the modules fit together.

mod agent;
pub mod analysis;
pub mod catalog;
pub mod cli;
pub mod collect;
mod compat;
pub mod model;
pub mod output;
mod recording;
pub mod server;
pub mod store;
pub mod text;

pub use compat::*;
