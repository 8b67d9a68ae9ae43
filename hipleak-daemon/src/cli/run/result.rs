//! How the result of a run is told.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use crate::agent;
use crate::analysis::gate::{Outcome, RunResult};
use crate::model::{Layer, Process, State};
use crate::output::report;
use crate::text;

impl From<Outcome> for ExitCode {
    fn from(outcome: Outcome) -> Self {
        Self::from(outcome as u8)
    }
}

impl RunResult {
    /// The verdict and the call sites, for standard error.
    pub fn words(&self) -> String {
        // Growth that no call explains does not fail the run, but it should be seen.
        let is_notable = |process: &&Process| {
            let layer = process.diagnosis.as_ref().map(|found| found.layer);
            process.state != State::Stable || layer == Some(Layer::BelowRuntime)
        };
        let notable = self.processes.iter().filter(is_notable);
        let summaries: String = notable.map(report::summary).collect();
        format!("{summaries}hipleak: {}\n", text::printable(&self.reason))
    }

    /// The evidence about the worst process, or about the command if none used a runtime.
    pub fn worst(&self, pid: u32, command: &[OsString]) -> Process {
        let mut worst = self.processes.first().cloned().unwrap_or_else(|| {
            let name = command
                .first()
                .and_then(|program| Path::new(program).file_name())
                .unwrap_or_default();
            let now = agent::unix_seconds();
            Process {
                pid,
                comm: text::printable(name.as_encoded_bytes()),
                started_at: now,
                observed_at: now,
                ..Process::default()
            }
        });
        worst.notes.insert(
            0,
            format!(
                "The result of `hipleak run`: {}",
                text::printable(&self.reason)
            ),
        );
        worst
    }
}
