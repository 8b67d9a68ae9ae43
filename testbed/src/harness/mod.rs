//! Runs daemons and workloads for a test, and ends them afterwards.

pub mod cgroup;
pub mod daemon;
pub mod http;
pub mod metrics;
pub mod namespace;
pub mod process;
pub mod puppet;
pub mod wait;
