//! Finds out what the files that processes map are.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::{Watcher, is_same_file};
use crate::agent::attach::lock;
use crate::agent::attach::registry::{Target, Use};
use crate::collect::discovery::library::{Facts, Opened};
use crate::collect::discovery::named_runtime;
use crate::collect::procfs::{Host, Mapping};
use crate::model::LibraryStatus;

/// Past this many, the files known to be no runtime are forgotten and looked at again.
const MOST_ORDINARY_FILES: usize = 1 << 16;

/// The files known to be no runtime, by a hash of their device, inode and path.
#[derive(Clone, Default)]
pub struct Ordinary(RandomState, Arc<Mutex<HashSet<u64>>>);

impl Ordinary {
    pub fn contains(&self, mapping: &Mapping) -> bool {
        lock(&self.1).contains(&self.hash(mapping))
    }

    fn insert(&self, mapping: &Mapping) {
        let mut hashes = lock(&self.1);
        if hashes.len() >= MOST_ORDINARY_FILES {
            hashes.clear();
        }
        hashes.insert(self.hash(mapping));
    }

    fn hash(&self, mapping: &Mapping) -> u64 {
        (self.0).hash_one((mapping.device, mapping.inode, mapping.path.as_os_str()))
    }
}

impl Watcher {
    /// Queues a job to find out what a mapped file is.
    pub(super) fn open(
        &mut self,
        pid: u32,
        start_ticks: u64,
        mapping: Mapping,
        mapped_after: Option<Instant>,
    ) {
        let by_name = named_runtime(&mapping.path);
        if let Some(runtime) = by_name {
            let uses = &mut self.registry.process(pid, start_ticks).uses;
            if !uses
                .iter()
                .any(|used| is_same_file(&used.mapping, &mapping))
            {
                uses.push(Use {
                    mapping: mapping.clone(),
                    mapped_after,
                    target: Target::Opening(runtime, Instant::now()),
                });
            }
        }
        let (host, ordinary, file) = (self.host.clone(), self.ordinary.clone(), mapping.clone());
        let job = move || {
            if ordinary.contains(&file) {
                return Ok(None);
            }
            let opened = open_mapped(&host, pid, &file)?;
            if opened.is_none() {
                ordinary.insert(&file);
            }
            Ok(opened)
        };
        let queued = self.submit(mapping.device, job, move |this, outcome| {
            if by_name.is_some() || matches!(outcome, Ok(Some(_))) {
                this.opened(pid, start_ticks, mapping, mapped_after, outcome);
            }
        });
        if !queued {
            self.next_scan = Instant::now();
        }
    }

    fn opened(
        &mut self,
        pid: u32,
        start_ticks: u64,
        mapping: Mapping,
        mut mapped_after: Option<Instant>,
        outcome: Result<Option<Opened>>,
    ) {
        let uses = &mut self.registry.process(pid, start_ticks).uses;
        let earlier = uses
            .extract_if(.., |used| is_same_file(&used.mapping, &mapping))
            .next();
        if let Some(earlier) = &earlier {
            mapped_after = earlier.mapped_after;
        }
        let target = match outcome {
            Ok(opened) => opened.and_then(|opened| self.adopt(opened)),
            Err(error) if has_vanished(&error) => {
                // If the process lives, the mapping has moved or changed its bounds.
                self.shared.send(move |this| this.survey(pid, None));
                None
            }
            Err(error) => match earlier.map(|used| used.target) {
                // Only the first failure is news.
                Some(known @ Target::Unreadable(..)) => Some(known),
                _ => named_runtime(&mapping.path).map(|runtime| {
                    Target::Unreadable(self.failure(runtime, &mapping.path, &error), Instant::now())
                }),
            },
        };
        self.registry
            .process(pid, start_ticks)
            .uses
            .extend(target.map(|target| Use {
                mapping,
                mapped_after,
                target,
            }));
    }

    /// Decides what to do about a runtime library that a process maps.
    fn adopt(&mut self, opened: Opened) -> Option<Target> {
        let (id, mount) = (opened.id, opened.mount);
        let target = if let Some(reason) = self.options.exclusion(&opened) {
            Some(Target::Excluded(Arc::new(Facts::unprobed(
                opened.runtime,
                &opened.path,
                LibraryStatus::Excluded,
                reason,
            ))))
        } else if !self.options.discover && !self.registry.libraries.contains_key(&id) {
            self.registry
                .twin(opened.content)
                .map(|(id, _)| Target::Library { id, mount })
        } else {
            self.registry.library(&opened);
            let users = self.registry.users().remove(&id).unwrap_or_default();
            if self.registry.libraries[&id]
                .wants_attaching(users.iter().map(|&(_, _, mount)| mount).chain([mount]))
            {
                self.attach(opened);
                return Some(Target::Library { id, mount });
            }
            Some(Target::Library { id, mount })
        };
        self.discard(id.0, opened);
        target
    }
}

fn open_mapped(host: &Host, pid: u32, mapping: &Mapping) -> Result<Option<Opened>> {
    let process = host.process(pid)?;
    let is_mapped = || (process.executable_mappings()).is_ok_and(|all| all.contains(mapping));
    let is_lost = |outcome: &Result<_>| outcome.as_ref().is_err_and(has_vanished) && is_mapped();
    let mut outcome = Opened::mapped_by(&process, mapping);
    // The second try is for a library that was unloaded, and loaded again in the same place.
    if is_lost(&outcome) {
        outcome = Opened::mapped_by(&process, mapping);
    }
    // Another survey would only lead back here, for ever.
    ensure!(!is_lost(&outcome), "its file system no longer has it");
    outcome
}

fn has_vanished(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
}
