//! Starts and stops the two tracers.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use hipleak_testbed::{Daemon, DaemonBuilder, Process, Rocm, cache, patience};

pub struct Tracers {
    pub hipleak: PathBuf,
}

impl Tracers {
    /// hipleak with its own default interval, where the harness has a short one.
    pub fn hipleak(&self) -> DaemonBuilder {
        self.as_packaged().args(["--interval", "5s"])
    }

    /// hipleak with the harness's interval, and a probe on every call.
    pub fn eager_hipleak(&self) -> DaemonBuilder {
        self.as_packaged().args(NO_BUDGET)
    }

    /// With the allocator's setting that the systemd unit and the image have.
    fn as_packaged(&self) -> DaemonBuilder {
        Daemon::builder(&self.hipleak).env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    }

    /// Returns once it has attached to the copy's HSA.
    pub fn bpftrace(rocm: &Rocm) -> Process {
        let mut command = Command::new("bpftrace");
        command.args(["-B", "line"]);
        command.arg(cache::workspace().join("xtask/src/bench/baseline.bt"));
        let mut bpftrace = Process::spawn(command.arg(rocm.hsa()));
        bpftrace.wait_for_line("attached");
        bpftrace
    }
}

/// The version that the Python callers run on.
pub const PYTHON: &str = "3.12";
pub const NO_BUDGET: [&str; 2] = ["--overhead-budget", "off"];

/// Interrupts a tracer, and returns the time until it is gone with its probes.
pub fn stop(tracer: &mut Process) -> Duration {
    let start = Instant::now();
    tracer.signal(libc::SIGINT);
    while tracer.is_running() && start.elapsed() < patience() {
        std::thread::sleep(Duration::from_millis(1));
    }
    let took = start.elapsed();
    assert!(tracer.wait().success(), "a tracer failed as it stopped");
    took
}
