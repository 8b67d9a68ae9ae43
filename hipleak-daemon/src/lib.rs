//! Finds GPU runtime leaks with eBPF. `docs/architecture.md` shows how the modules fit together.

pub mod blame;
pub mod catalog;
pub mod cli;
pub mod discovery;
pub mod evidence;
pub mod export;
pub mod host;
pub mod ledger;
pub mod library;
pub mod monitor;
pub mod probe;
pub mod snapshot;
pub mod store;
pub mod text;
pub mod verdict;
pub mod wake;
pub mod web;
