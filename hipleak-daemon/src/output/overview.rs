//! What a view of the whole host shows, be it the page or the table.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::words;
use crate::model::{Casualty, LibraryStatus, Process, ResourceUse, Snapshot, State};
use crate::text;

/// `12 processes traced: 1 leaking, 2 growing`, and whether others escape hipleak.
pub fn headline(snapshot: &Snapshot) -> String {
    let blind = snapshot.daemon.blind_spots().next();
    tally(&snapshot.processes) + blind.map_or("", |_| "; hipleak is partly blind")
}

fn tally(processes: &[Process]) -> String {
    if processes.is_empty() {
        return "No process is traced".to_owned();
    }
    let news: Vec<_> = [State::Leaking, State::Growing]
        .into_iter()
        .map(|state| (state, processes.iter().filter(|p| p.state == state).count()))
        .filter(|&(_, count)| count > 0)
        .map(|(state, count)| format!("{count} {}", state.name()))
        .collect();
    let traced = words::counted(processes.len() as u64, "process");
    if news.is_empty() {
        format!("{traced} traced: none leaking")
    } else {
        format!("{traced} traced: {}", news.join(", "))
    }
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

/// The resources of a process that earn a row, on a host with `processes` of them.
///
/// Those that grow always do. A process with none shows its largest, fewer on a busier host.
pub fn shown(process: &Process, processes: usize) -> Vec<&ResourceUse> {
    let mut uses: Vec<_> = process.resources.iter().collect();
    if uses.iter().any(|used| used.state != State::Stable) {
        uses.retain(|used| used.state != State::Stable);
        return uses;
    }
    uses.sort_by_key(|used| Reverse((used.throttled, used.outstanding)));
    let holding = uses.iter().filter(|used| used.outstanding > 0).count();
    uses.truncate(holding.min(24 / processes.max(1)).clamp(1, 4));
    uses
}

/// What the marks on these levels mean, one line each.
pub fn legend<'a>(uses: impl Iterator<Item = &'a ResourceUse>) -> Vec<String> {
    let marks: BTreeSet<_> = uses
        .filter_map(|used| words::inexactness(used.accuracy))
        .collect();
    let line = |(mark, meaning)| format!("{mark} {meaning}");
    marks.into_iter().map(line).collect()
}

/// `OOM-killed 12 min ago while leaking hsa_signal`.
pub fn fate(casualty: &Casualty, now: f64) -> String {
    let how = if casualty.oom_killed {
        "OOM-killed"
    } else {
        "ended"
    };
    let ago = text::duration((now - casualty.ended_at).max(0.0));
    match casualty.leaking {
        Some(resource) => format!("{how} {ago} ago while leaking {resource}"),
        None => format!("{how} {ago} ago, with no GPU leak"),
    }
}
