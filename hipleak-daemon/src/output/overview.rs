//! What a view of the whole host shows, be it the page or the table.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::words::{self, Measure, Part};
use super::{Severity, columns, workload_name};
use crate::model::{
    Casualty, LibraryStatus, Process, ResourceUse, Snapshot, State, WorkloadDeaths,
};
use crate::text;

/// `12 processes traced: 1 leaking, 2 growing`, the deaths, and whether others escape hipleak.
pub fn headline(snapshot: &Snapshot) -> String {
    let mut parts = vec![tally(&snapshot.processes)];
    if !snapshot.daemon.deaths.is_empty() {
        let workloads = words::counted(snapshot.daemon.deaths.len() as u64, "workload");
        parts.push(format!("{workloads} lately died of growth"));
    }
    parts.extend(
        snapshot
            .daemon
            .blind_spots()
            .next()
            .map(|_| "hipleak is partly blind".to_owned()),
    );
    parts.join("; ")
}

fn tally(processes: &[Process]) -> String {
    if processes.is_empty() {
        return "No process is traced".to_owned();
    }
    let news: Vec<_> = [Severity::Critical, Severity::Leaking, Severity::Growing]
        .into_iter()
        .map(|level| {
            (
                level,
                processes
                    .iter()
                    .filter(|p| Severity::of(p) == level)
                    .count(),
            )
        })
        .filter(|&(_, count)| count > 0)
        .map(|(level, count)| format!("{count} {}", level.name()))
        .collect();
    let traced = words::counted(processes.len() as u64, "process");
    if news.is_empty() {
        format!("{traced} traced: none leaking")
    } else {
        format!("{traced} traced: {}", news.join(", "))
    }
}

/// A sentence about one process that is urgent or has ended.
pub struct Notice {
    pub label: &'static str,
    pub pid: u32,
    pub name: String,
    pub words: String,
}

/// The critical processes, soonest first.
pub fn urgent(snapshot: &Snapshot) -> Vec<Notice> {
    let left = |process| words::next_limit(process).map_or(0.0, |next| next.seconds);
    let mut processes: Vec<_> = snapshot.processes.iter().collect();
    processes.sort_by(|a, b| left(a).total_cmp(&left(b)));
    let notice = |process: &Process| {
        Some(Notice {
            label: Severity::Critical.name(),
            pid: process.pid,
            name: workload_name(&process.comm, &process.workload),
            words: words::exhaustion(process)?,
        })
    };
    processes.into_iter().filter_map(notice).collect()
}

/// The deaths of growth, with a crash loop as one, and then the other ends that were no cure.
pub fn ended(snapshot: &Snapshot) -> Vec<Notice> {
    let ago = |at: f64| text::duration((snapshot.taken_at - at).max(0.0));
    let died = |run: &WorkloadDeaths| {
        let (cause, ago) = (words::cause_of_death(&run.death), ago(run.ended_at));
        let grew = (run.death.resource).map(|resource| format!(", as {resource} grew"));
        let again = (run.count > 1).then(|| format!(" ({} deaths in a row)", run.count));
        let (grew, again) = (grew.unwrap_or_default(), again.unwrap_or_default());
        Notice {
            label: Severity::Died.name(),
            pid: run.pid,
            name: workload_name(&run.comm, &run.workload),
            words: format!("{cause} {ago} ago{grew}{again}"),
        }
    };
    let other = |lost: &Casualty| {
        let how = if lost.oom_killed {
            "OOM-killed"
        } else {
            "ended"
        };
        let leak = lost
            .leaking
            .map(|resource| format!(" while leaking {resource}"));
        Notice {
            label: "ended",
            pid: lost.pid,
            name: workload_name(&lost.comm, &lost.workload),
            words: format!(
                "{how} {} ago{}",
                ago(lost.ended_at),
                leak.unwrap_or_default()
            ),
        }
    };
    let deaths = &snapshot.daemon.deaths;
    let is_told = |lost: &Casualty| {
        (deaths.iter()).any(|run| {
            (&run.comm, &run.workload) == (&lost.comm, &lost.workload)
                && lost.ended_at <= run.ended_at
        })
    };
    let others = snapshot
        .daemon
        .casualties
        .iter()
        .filter(|lost| !is_told(lost));
    deaths.iter().map(died).chain(others.map(other)).collect()
}

/// Why no process is listed, and what to do about it.
pub fn why_empty(snapshot: &Snapshot) -> String {
    if !snapshot.daemon.ready {
        return "hipleak is still starting. Look again in a moment.".to_owned();
    }
    let libraries = snapshot.daemon.libraries.iter();
    let watched: BTreeSet<_> = libraries
        .filter(|library| library.status == LibraryStatus::Attached)
        .map(|library| words::release(library.runtime, &library.version))
        .collect();
    let watching = if watched.is_empty() {
        "No HSA, HIP, OpenCL or CUDA library is probed yet".to_owned()
    } else {
        format!("Watching {}", Vec::from_iter(watched).join(", "))
    };
    format!(
        "{watching}. A process shows here once it uses a GPU runtime. \
         If one does so now, `hipleak doctor` says what hides it."
    )
}

/// The processes that earn rows, and a sentence for the rest, such as a data loader's workers.
pub fn listed(processes: &[Process]) -> (Vec<&Process>, Option<String>) {
    let (idle, listed): (Vec<_>, Vec<_>) = processes.iter().partition(|process| {
        let has_news = process.critical.is_some() || process.diagnosis.is_some();
        process.resources.is_empty() && process.forecasts.is_empty() && !has_news
    });
    let names: BTreeSet<_> = idle.iter().map(|process| process.comm.as_str()).collect();
    let names = columns::clip(&Vec::from_iter(names).join(", "), 50);
    let count = words::counted(idle.len() as u64, "process");
    (
        listed,
        (!idle.is_empty()).then(|| format!("{count} with no GPU object counted: {names}.")),
    )
}

/// A row of a process: a resource, or the part of the footprint that makes it critical.
pub struct Row<'a> {
    pub name: &'static str,
    pub measure: Measure<'a>,
    pub severity: Severity,
    pub used: Option<&'a ResourceUse>,
}

impl Row<'_> {
    /// How to plot it.
    pub fn state(&self) -> State {
        self.used.map_or(State::Leaking, |used| used.state)
    }
}

/// The rows of a process, on a host with `processes` of them.
///
/// What grows always has one. A process with none shows its largest resources, fewer on a busier host.
pub fn rows(process: &Process, processes: usize) -> Vec<Row<'_>> {
    let part = (process.critical).and_then(|limit| Part::against(limit, process));
    let mut uses: Vec<_> = process.resources.iter().collect();
    if process.critical.is_some() || uses.iter().any(|used| used.state != State::Stable) {
        uses.retain(|used| used.state != State::Stable);
    } else {
        uses.sort_by_key(|used| Reverse((used.throttled, used.outstanding)));
        let holding = uses.iter().filter(|used| used.outstanding > 0).count();
        uses.truncate(holding.min(24 / processes.max(1)).clamp(1, 4));
    }
    let critical = part.map(|part| Row {
        name: part.quantity.title(),
        measure: part.measure(),
        severity: Severity::Critical,
        used: None,
    });
    let resources = uses.into_iter().map(|used| Row {
        name: used.resource.name(),
        measure: Measure::telling(used),
        severity: used.state.into(),
        used: Some(used),
    });
    critical.into_iter().chain(resources).collect()
}

/// What the marks on these levels mean, one line each.
pub fn legend<'a>(rows: impl Iterator<Item = &'a Row<'a>>) -> Vec<String> {
    let marks: BTreeSet<_> = rows
        .filter_map(|row| words::inexactness(row.used?.accuracy))
        .collect();
    let line = |(mark, meaning)| format!("{mark} {meaning}");
    marks.into_iter().map(line).collect()
}
