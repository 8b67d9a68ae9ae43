//! Probes libraries, keeps their probes in place, and lets them go.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};

use super::Watcher;
use crate::agent::attach::guard::Rewrite;
use crate::agent::attach::{GIVE_UP_AFTER, Probed};
use crate::agent::work_queue::with_timeout;
use crate::catalog::Runtime;
use crate::collect::discovery::Options;
use crate::collect::discovery::library::{Facts, FileId, Opened};
use crate::collect::procfs::{Host, libraries};
use crate::model::LibraryStatus;
use crate::text;

impl Watcher {
    /// Probes the given and the system's libraries, so that their processes count from birth.
    pub(super) fn pin_libraries(&mut self) -> Result<()> {
        for path in self.options.libraries.clone() {
            self.pin(&path)
                .with_context(|| format!("cannot probe {}; check --library", shown(&path)))?;
        }
        for path in libraries::in_folders(&self.options.folders) {
            if let Err(error) = self.pin(&path) {
                log::debug!("passing over {}: {error:#}", shown(&path));
            }
        }
        let (options, host) = (self.options.clone(), self.host.clone());
        let installed = with_timeout("attach", GIVE_UP_AFTER, move || {
            open_system_libraries(&options, &host)
        });
        if installed.is_none() {
            log::warn!(
                "a folder of the system's libraries does not answer, so each runtime is probed \
                 only once a process maps it; check the mounts that ld.so.conf names"
            );
        }
        for opened in installed.into_iter().flatten() {
            self.registry.library(&opened).pinned = true;
            self.attach(opened);
        }
        Ok(())
    }

    fn pin(&mut self, path: &Path) -> Result<()> {
        let path = path.to_owned();
        let opened = with_timeout("attach", GIVE_UP_AFTER, move || Opened::at(&path))
            .context("its file system does not answer")??;
        let id = opened.id;
        if self.options.exclusion(&opened).is_none() && !self.registry.libraries.contains_key(&id) {
            self.registry.library(&opened).pinned = true;
            let outcome = Ok(Probed::attach(opened, Arc::clone(&self.attacher))?);
            self.attached(id, outcome);
        }
        Ok(())
    }

    pub(super) fn attach(&mut self, opened: Opened) {
        if self.registry.library(&opened).attaching_since.is_none() {
            self.queue_attach(opened.id, move || Ok(opened));
        }
    }

    fn queue_attach(&mut self, id: FileId, open: impl FnOnce() -> Result<Opened> + Send + 'static) {
        let attacher = Arc::clone(&self.attacher);
        let job = move || Probed::attach(open()?, attacher);
        let queued = self.submit(id.0, job, move |this, outcome| this.attached(id, outcome));
        if let Some(library) = self.registry.libraries.get_mut(&id) {
            library.attaching_since = queued.then(Instant::now);
        }
    }

    fn attached(&mut self, id: FileId, outcome: Result<(Facts, Probed)>) {
        let Some(mut library) = self.registry.libraries.remove(&id) else {
            return;
        };
        library.attaching_since = None;
        match outcome {
            Ok((facts, probed)) => {
                let twin = self.registry.twin(probed.content());
                if library.probed.is_none() && twin.is_none() {
                    announce(&facts);
                }
                library
                    .covered_since
                    .get_or_insert(twin.map_or_else(Instant::now, |(_, since)| since));
                (library.facts, library.failed_at) = (Arc::new(facts), None);
                // The old probes go only now that the new ones count, so no call is missed.
                self.discard(id.0, library.probed.replace(Arc::new(probed)));
            }
            Err(error) => {
                let facts = self.failure(
                    library.facts.info.runtime,
                    Path::new(&library.facts.info.path),
                    &error,
                );
                library.failed_at = Some(Instant::now());
                if library.probed.is_none() {
                    library.facts = facts;
                }
            }
        }
        self.registry.libraries.insert(id, library);
    }

    pub(super) fn failure(
        &mut self,
        runtime: Runtime,
        path: &Path,
        error: &anyhow::Error,
    ) -> Arc<Facts> {
        let facts = Facts::unprobed(runtime, path, LibraryStatus::Failed, &format!("{error:#}"));
        self.registry.failures += 1;
        // A damaged library that every job loads would otherwise fill the journal.
        let level = if self.registry.failures <= 32 || self.registry.failures.is_power_of_two() {
            log::Level::Warn
        } else {
            log::Level::Debug
        };
        log::log!(
            level,
            "cannot probe {}: {}",
            facts.info.path,
            facts.reason.as_deref().unwrap_or_default()
        );
        Arc::new(facts)
    }

    /// Lets go of libraries that nobody maps, and retries or moves the probes that need it.
    pub(super) fn tend_libraries(&mut self) {
        self.follow_rewrites();
        let (mut unused, mut reopen) = (Vec::new(), self.registry.take_retries());
        let users = self.registry.users();
        for (id, library) in &self.registry.libraries {
            match users.get(id) {
                None if !library.pinned && library.attaching_since.is_none() => unused.push(*id),
                Some(users)
                    if library.wants_attaching(users.iter().map(|&(_, _, mount)| mount)) =>
                {
                    reopen.extend(users.first().map(|&(pid, used, _)| {
                        (pid, self.registry.processes[&pid].start_ticks, used.clone())
                    }));
                }
                _ => {}
            }
        }
        for id in unused {
            let library = self.registry.libraries.remove(&id);
            self.discard(id.0, library);
        }
        for (pid, start_ticks, used) in reopen {
            self.open(pid, start_ticks, used.mapping, used.mapped_after);
        }
    }

    /// Says which files have lost their probes to a writer, and probes those that it has finished.
    fn follow_rewrites(&mut self) {
        let mut finished = Vec::new();
        for (&id, library) in &mut self.registry.libraries {
            let Some(probed) = &library.probed else {
                continue;
            };
            let Some(rewrite) = probed.guard.rewrite() else {
                continue;
            };
            if library.covered_since.take().is_some() {
                let Opened { runtime, path, .. } = &probed.opened;
                let reason =
                    "it is being rewritten in place; hipleak will probe it again after that";
                log::warn!("the probes are off {}: {reason}", shown(path));
                let facts = Facts::unprobed(*runtime, path, LibraryStatus::Failed, reason);
                library.facts = Arc::new(facts);
            }
            if rewrite == Rewrite::Done && library.attaching_since.is_none() {
                finished.extend(library.probed.take().map(|probed| (id, probed)));
            }
        }
        for (id, probed) in finished {
            self.queue_attach(id, move || probed.opened.again());
        }
    }
}

fn open_system_libraries(options: &Options, host: &Host) -> Vec<Opened> {
    let open = |path: &Path| {
        // If a process maps it, that will be reported as a failure.
        Opened::at(path).inspect_err(|error| log::debug!("passing over {}: {error:#}", shown(path)))
    };
    (options.system_libraries(host).iter())
        .filter_map(|path| open(path).ok())
        .filter(|opened| options.exclusion(opened).is_none())
        .collect()
}

fn announce(facts: &Facts) {
    let info = &facts.info;
    log::info!("probing {} {} at {}", info.runtime, info.version, info.path);
    for (resource, reason) in &facts.disabled {
        log::warn!("{resource} is not counted in {}: {reason}", info.path);
    }
    for advisory in &info.advisories {
        log::info!(
            "{} {} may be affected by {}; see {}",
            info.runtime,
            info.version,
            advisory.id,
            advisory.reference
        );
    }
}

fn shown(path: &Path) -> String {
    text::printable(path.as_os_str().as_encoded_bytes())
}
