//! The Prometheus metrics. `docs/metrics.md` describes each.

mod daemon;
mod links;
mod process;
mod series;
#[cfg(test)]
mod tests;

pub(crate) use links::{Link, links};
use series::Labels;

use crate::model::{Snapshot, Workload};

/// The media type of what [`render`] returns.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// One scrape, in Prometheus's text format.
pub fn render(snapshot: &Snapshot) -> Vec<u8> {
    let mut out = Vec::new();
    process::resources(&mut out, &snapshot.processes);
    process::identities(&mut out, &snapshot.processes);
    process::footprints(&mut out, &snapshot.processes);
    process::limits(&mut out, &snapshot.processes);
    daemon::endings(&mut out, &snapshot.daemon);
    daemon::deaths(&mut out, &snapshot.daemon);
    daemon::health(&mut out, snapshot);
    daemon::coverage(&mut out, &snapshot.daemon);
    out
}

fn labels(pairs: &[(&'static str, &str)]) -> Labels {
    let own = |&(name, value): &(_, &str)| (name, value.to_owned());
    pairs.iter().map(own).collect()
}

fn process_labels(pid: u32, comm: &str, more: &[(&'static str, &str)]) -> Labels {
    labels(&[&[("pid", pid.to_string().as_str()), ("comm", comm)], more].concat())
}

fn workload_pairs(workload: &Workload) -> [(&'static str, &str); 5] {
    [
        ("unit", &workload.unit),
        ("container", &workload.container),
        ("pod", &workload.pod),
        ("namespace", &workload.namespace),
        ("hpc_job", &workload.hpc_job),
    ]
}
