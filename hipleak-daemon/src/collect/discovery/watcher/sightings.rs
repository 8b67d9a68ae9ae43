//! Finds out what the files that processes map are.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::{Message, Watcher, is_same_file};
use crate::collect::discovery::registry::{Target, Use};
use crate::collect::discovery::{Facts, Opened, named_runtime};
use crate::collect::procfs::{Host, Mapping};
use crate::model::LibraryStatus;

/// What a file that a process maps turned out to be.
pub struct Sighting {
    pid: u32,
    start_ticks: u64,
    mapping: Mapping,
    mapped_after: Option<Instant>,
    outcome: Result<Option<Opened>>,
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
        let (host, ordinary, post) = (self.host.clone(), self.ordinary.clone(), self.post.clone());
        let queued = self.files.submit(mapping.device, move || {
            let outcome = if ordinary.contains(&mapping) {
                Ok(None)
            } else {
                open_mapped(&host, pid, &mapping)
            };
            if matches!(outcome, Ok(None)) {
                ordinary.insert(&mapping);
            }
            if by_name.is_some() || matches!(outcome, Ok(Some(_))) {
                post.send(Message::Sighted(Box::new(Sighting {
                    pid,
                    start_ticks,
                    mapping,
                    mapped_after,
                    outcome,
                })));
            }
            true
        });
        if !queued {
            self.next_scan = Instant::now();
        }
    }

    pub(super) fn sighted(&mut self, sighting: Sighting) {
        let Sighting {
            pid,
            start_ticks,
            mapping,
            mut mapped_after,
            outcome,
        } = sighting;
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
                self.post.send(Message::Survey(pid));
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
        // Even closing a file can hang.
        self.files.submit(id.0, move || {
            drop(opened);
            true
        });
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
