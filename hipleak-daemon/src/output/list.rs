//! The table of `hipleak report --list`.

use serde_json::json;

use super::{Severity, columns, words, workload_name};
use crate::model::Process;

const LONGEST_NAME: usize = 44;

/// One report, live or stored.
pub(crate) struct Entry {
    pub process: Process,
    pub live: bool,
    /// Whether it is an earlier report of a process that still runs.
    pub superseded: bool,
    /// Its place among the reports of its pid, where there are several.
    pub number: Option<usize>,
}

impl Entry {
    /// What asks for this report and no other.
    fn id(&self) -> String {
        let pid = self.process.pid;
        (self.number).map_or_else(|| pid.to_string(), |number| format!("{pid}@{number}"))
    }

    fn when(&self) -> String {
        match self.process.ended {
            _ if self.live => "running".to_owned(),
            Some(end) => format!("ended {}", words::time(end.at)),
            None => format!("seen  {}", words::time(self.process.observed_at)),
        }
    }

    /// A sentence that points to it from another report.
    pub(crate) fn mention(&self) -> String {
        let name = workload_name(&self.process.comm, &self.process.workload);
        let (verdict, when) = (
            Severity::of(&self.process).name(),
            self.when().replace("  ", " "),
        );
        format!(
            "`hipleak report {}` also matches: {name}, {verdict}, {when}.",
            self.id()
        )
    }
}

pub(crate) fn table(entries: &[Entry]) -> String {
    let row = |entry: &Entry| {
        let process = &entry.process;
        let name = columns::clip(
            &workload_name(&process.comm, &process.workload),
            LONGEST_NAME,
        );
        let verdict = Severity::of(process).name().to_owned();
        [
            entry.id(),
            name,
            verdict,
            words::subject(process),
            entry.when(),
        ]
    };
    let headings = ["REPORT", "WORKLOAD", "VERDICT", "OF", "WHEN"].map(String::from);
    columns::table(headings, entries.iter().map(row))
}

pub(crate) fn json(entries: &[Entry]) -> String {
    let row = |entry: &Entry| {
        let process = &entry.process;
        json!({
            "report": entry.id(), "live": entry.live, "verdict": Severity::of(process).name(),
            "pid": process.pid, "comm": process.comm, "workload": process.workload,
            "observed_at": process.observed_at, "ended": process.ended,
        })
    };
    format!(
        "{:#}\n",
        entries.iter().map(row).collect::<serde_json::Value>()
    )
}
