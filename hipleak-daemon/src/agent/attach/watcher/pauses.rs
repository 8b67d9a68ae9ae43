//! Watches for reasons to pause a process, its budget and its debugger, and changes the links.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{HOUSEKEEPING, Watcher};
use crate::agent::attach::debugger::Stage;
use crate::agent::attach::links::Layout;
use crate::collect::discovery::library::FileId;

/// The time between looks for a tracer, which no event tells of: at least, and for each process.
const TRACER_POLL: (Duration, Duration) = (Duration::from_millis(250), Duration::from_millis(10));
const URGENT_POLL: Duration = Duration::from_millis(50);

impl Watcher {
    /// Charges each process for its probes. Returns the time until the next check.
    pub(super) fn check_budget(&mut self) -> Duration {
        let budget = self.budget.as_ref();
        let Some((budget, tables)) = budget.filter(|_| !self.registry.processes.is_empty()) else {
            return HOUSEKEEPING;
        };
        for record in tables.records() {
            let Some(process) = self.registry.processes.get_mut(&record.pid) else {
                continue;
            };
            let families: BTreeSet<_> = record.counters.keys().map(|it| it.family()).collect();
            let totals = families.into_iter().map(|it| (it, record.cost_of(it)));
            for family in process.account.charge(*budget, Instant::now(), totals) {
                log::warn!(
                    "probes cost process {} more than --overhead-budget allows, so its {family} is \
                     paused, and counted only in windows",
                    record.pid
                );
            }
        }
        budget.interval()
    }

    /// Looks at one thread of each process. Returns the time until the next look.
    pub(super) fn check_tracers(&mut self) -> Duration {
        let pids: Vec<_> = self.registry.processes.keys().copied().collect();
        for &pid in &pids {
            self.check_thread(pid);
        }
        let mut processes = self.registry.processes.values();
        match u32::try_from(pids.len()).unwrap_or(u32::MAX) {
            0 => HOUSEKEEPING,
            count if processes.any(|it| it.debugger.is_urgent()) => {
                URGENT_POLL.max(TRACER_POLL.1 * count / 5)
            }
            count => TRACER_POLL.0.max(TRACER_POLL.1 * count),
        }
    }

    fn check_thread(&mut self, pid: u32) -> Option<()> {
        let process = self.registry.processes.get(&pid)?;
        let status = self.host.live_thread(pid, process.thread)?;
        let linked = self.registry.has_links(pid, process);
        let process = self.registry.processes.get_mut(&pid)?;
        let before = process.debugger.stage;
        process.thread = status.id;
        process.debugger.observe(status, linked, Instant::now());
        match (before, process.debugger.stage) {
            (Stage::Traced, Stage::Detaching) => {
                log::info!("a debugger has stopped process {pid}, so its probes are paused");
            }
            (Stage::Traced, Stage::Checking) => self.check_breakpoints(pid),
            _ => {}
        }
        Some(())
    }

    fn check_breakpoints(&mut self, pid: u32) {
        let process = &self.registry.processes[&pid];
        let expected: Vec<_> = (self.registry.probed_uses(process))
            .map(|(used, library, probed)| {
                let is_linked = |group| library.covers(group, process.scope(pid));
                (used.mapping.clone(), probed.offsets(is_linked))
            })
            .collect();
        let host = self.host.clone();
        let job = move || {
            let process = host.process(pid)?;
            expected
                .iter()
                .try_fold(true, |is_intact, (mapping, offsets)| {
                    Ok(is_intact && !process.breakpoints(mapping, offsets)?.contains(&false))
                })
        };
        self.submit(("process", pid), job, move |this, is_intact| {
            if let Some(process) = this.registry.processes.get_mut(&pid) {
                process.debugger.checked(is_intact.unwrap_or(false));
            }
        });
    }

    /// Brings each library's links, and each process's pauses, up to date.
    pub(super) fn relink(&mut self) {
        self.follow_rewrites();
        let layouts = self.registry.wanted_layouts();
        for (&id, wanted) in &layouts {
            self.queue_relink(id, wanted);
        }
        let elapsed = std::mem::replace(&mut self.relinked_at, Instant::now()).elapsed();
        self.registry.account_pauses(&layouts, elapsed);
    }

    fn queue_relink(&mut self, id: FileId, wanted: &Layout) -> Option<()> {
        let library = self.registry.libraries.get_mut(&id)?;
        if library.pending.is_some() || library.linked == *wanted {
            return None;
        }
        library.pending = Some(wanted.clone());
        let (probed, wanted) = (library.probed.clone()?, wanted.clone());
        let changed = Arc::downgrade(&probed);
        let job = move || Ok(probed.relink(&wanted));
        self.submit(id, job, move |this, linked| {
            // Other probes may have taken their place meanwhile.
            if let Some(library) = this.registry.libraries.get_mut(&id)
                && library.probed.as_ref().map(Arc::as_ptr) == Some(changed.as_ptr())
            {
                library.set_links(linked.unwrap_or_default());
            }
        });
        Some(())
    }
}
