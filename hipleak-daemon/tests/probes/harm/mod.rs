//! What could harm a traced process, or stop the monitoring. `docs/safety.md` lists the risks.

mod calls;
mod files;
mod host;
mod state;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hipleak_testbed::{Daemon, Namespace, Process, Puppet, cache, hazards};
use tempfile::TempDir;

use crate::support::wait_for_totals;

const HSA: &str = "libhsa-runtime64.so.1";

/// A test's own copy of the stand-in for HSA.
struct StandIn(TempDir);

impl StandIn {
    fn new() -> Self {
        let copy = Self(cache::scratch().unwrap());
        fs::copy(hazards::program("stand-in"), copy.path()).unwrap();
        copy
    }

    fn dir(&self) -> &Path {
        self.0.path()
    }

    fn path(&self) -> PathBuf {
        self.dir().join(HSA)
    }

    /// Starts `acrobat.cpp` on it.
    fn acrobat(&self) -> Puppet {
        Puppet::of(Process::spawn(&mut self.command()))
    }

    fn acrobat_inside(&self, namespace: &Namespace) -> Puppet {
        Puppet::of(namespace.spawn(&mut self.command()))
    }

    fn command(&self) -> Command {
        let mut command = Command::new(hazards::program("acrobat"));
        command.arg(self.path());
        command
    }
}

#[track_caller]
fn assert_counted_exactly(daemon: &Daemon, acrobat: &mut Puppet) {
    wait_for_totals(daemon, acrobat.tell("create 100").tell("destroy 30"));
}
