//! A single look at every runtime library that is installed or in use. It probes none of them.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use anyhow::Result;

use super::probed::{FileId, Opened, plan};
use super::{Facts, Options, named_runtime};
use crate::catalog::Runtime;
use crate::collect::procfs::Host;
use crate::model::LibraryStatus;

/// One library.
pub struct Found {
    /// What it is, and whether it could be probed.
    pub facts: Facts,
    /// How many processes map it.
    pub processes: u64,
    /// Whether `--library` names it.
    pub is_given: bool,
}

/// The libraries found by `deadline`, and whether the search had ended by then.
pub fn take(options: &Options, host: &Host, deadline: Instant) -> (Vec<Found>, bool) {
    let (sender, news) = mpsc::channel();
    let (options, host) = (options.clone(), host.clone());
    std::thread::spawn(move || search(&options, &host, |found| drop(sender.send(found))));
    let mut libraries: BTreeMap<_, Found> = BTreeMap::new();
    loop {
        match news.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok((id, found)) => {
                let key = (
                    found.facts.info.runtime,
                    id.ok_or_else(|| found.facts.info.path.clone()),
                );
                let processes = found.processes;
                libraries
                    .entry(key)
                    .and_modify(|known| known.processes += processes)
                    .or_insert(found);
            }
            Err(error) => {
                return (
                    libraries.into_values().collect(),
                    error == RecvTimeoutError::Disconnected,
                );
            }
        }
    }
}

fn search(options: &Options, host: &Host, mut report: impl FnMut((Option<FileId>, Found))) {
    let system = options.system_libraries(host);
    for (path, is_given) in options
        .libraries
        .iter()
        .map(|path| (path, true))
        .chain(system.iter().map(|path| (path, false)))
    {
        let (id, found) = inspect(options, Opened::at(path), path);
        report((id, Found { is_given, ..found }));
    }
    let mut ordinary = HashSet::new();
    let pids = host
        .pids()
        .ok()
        .filter(|_| options.discover)
        .unwrap_or_default();
    for process in pids.into_iter().filter_map(|pid| host.process(pid).ok()) {
        let mut mappings = process.executable_mappings().unwrap_or_default();
        mappings.dedup_by_key(|mapping| (mapping.device, mapping.inode));
        for mapping in mappings {
            if ordinary.contains(&(mapping.device, mapping.inode)) {
                continue;
            }
            match Opened::mapped_by(&process, &mapping).transpose() {
                Some(opened) if opened.is_ok() || named_runtime(&mapping.path).is_some() => {
                    let (id, found) = inspect(options, opened, &mapping.path);
                    report((
                        id,
                        Found {
                            processes: 1,
                            ..found
                        },
                    ));
                }
                _ => drop(ordinary.insert((mapping.device, mapping.inode))),
            }
        }
    }
}

fn inspect(options: &Options, opened: Result<Opened>, path: &Path) -> (Option<FileId>, Found) {
    let (id, runtime) = opened
        .as_ref()
        .ok()
        .map(|opened| (opened.id, opened.runtime))
        .unzip();
    let runtime = runtime.or(named_runtime(path)).unwrap_or(Runtime::Hsa);
    let unprobed = |status, reason: &str| Facts::unprobed(runtime, path, status, reason);
    let facts = opened.and_then(|opened| match options.exclusion(&opened) {
        Some(reason) => Ok(unprobed(LibraryStatus::Excluded, reason)),
        None => Ok(plan(&opened)?.0),
    });
    let facts =
        facts.unwrap_or_else(|error| unprobed(LibraryStatus::Failed, &format!("{error:#}")));
    (
        id,
        Found {
            facts,
            processes: 0,
            is_given: false,
        },
    )
}
