//! Real GPU runtimes on a null GPU, and the harness that tests hipleak on them.
//!
//! There are two halves. *Set-up* ([`debian`], [`Release`], [`tools`], [`Rocm`], [`Pocl`]) fetches
//! and builds on first use, without root, in one [`cache`] folder, and returns errors. The
//! *harness* ([`Process`], [`Namespace`], [`Daemon`], [`wait_for`]) runs things, ends them when it
//! is dropped, and panics with their logs when they misbehave.
//!
//! ```no_run
//! use hipleak_testbed::{Daemon, Process, Rocm};
//!
//! let rocm = Rocm::selected();
//! let daemon = Daemon::builder("hipleak").libraries(rocm.libraries()).start();
//! let leaker = Process::spawn(rocm.command("workload").args(["signal-leak", "-n", "100", "-z"]));
//! daemon.wait_for_outstanding(leaker.pid(), "hsa_signal", 100);
//! ```

mod harness;
mod setup;
pub mod trials;

pub use harness::cgroup::Cgroup;
pub use harness::daemon::{Daemon, DaemonBuilder};
pub use harness::http;
pub use harness::metrics::{Metrics, Sample};
pub use harness::namespace::Namespace;
pub use harness::process::{Process, field};
pub use harness::puppet::Puppet;
pub use harness::wait::{patience, wait_for, wait_for_within, wait_until};
pub use setup::llama::Llama;
pub use setup::pocl::Pocl;
pub use setup::python::Python;
pub use setup::release::{Installed, Release};
pub use setup::rocm::Rocm;
pub use setup::{cache, command, conda, debian, everything as set_up_everything, hazards, tools};
