//! Takes probes off one process, for its budget or its debugger, and keeps them on the others.
//!
//! The kernel cannot leave one process out of a file's links. So for as long as one must go
//! without some probes, each of the others gets links of its own for them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{HOUSEKEEPING, Watcher};
use crate::agent::attach::debugger::Stage;
use crate::agent::attach::links::{Group, Layout};
use crate::agent::attach::registry::{Process, Registry};
use crate::collect::bpf::Scope;
use crate::collect::discovery::library::FileId;
use crate::model::observation::PauseCause;

/// Each call passes every process's link, so only this many processes of a file get their own.
const MOST_OWN_LINKS: usize = 128;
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

impl Process {
    fn excludes(&self, group: Group) -> bool {
        self.debugger.excludes_probes() || group.is_some_and(|it| self.account.is_paused(it))
    }
}

impl Registry {
    /// Whether all of a process's probes are on, or all are off.
    fn has_links(&self, pid: u32, process: &Process) -> Option<bool> {
        let (mut all, mut none, scope) = (true, true, process.scope(pid));
        for (_, library, probed) in self.probed_uses(process) {
            all &= probed.groups().all(|group| library.covers(group, scope));
            let mut links = self
                .twins(probed.content())
                .flat_map(|(_, twin)| &twin.linked);
            none &= !links.any(|link| link.1 == Scope::All || link.1 == scope);
        }
        (all || none).then_some(!none)
    }

    /// Two libraries with one content may be one file, so they leave a process out together.
    fn wanted_layouts(&self) -> HashMap<FileId, Layout> {
        let (mut excluded, mut at_risk) = (BTreeSet::new(), BTreeSet::new());
        for process in self.processes.values() {
            for (_, _, probed) in self.probed_uses(process) {
                let groups = probed.groups().filter(|&group| process.excludes(group));
                excluded.extend(groups.map(|group| (probed.content(), group)));
                at_risk.extend(
                    process
                        .debugger
                        .may_hold_breakpoints
                        .then(|| probed.content()),
                );
            }
        }
        let users = self.users();
        let mut layouts = HashMap::new();
        for (&id, library) in &self.libraries {
            let Some(probed) = library.live_probes() else {
                continue;
            };
            let mut layout = Layout::new();
            for group in probed.groups() {
                let is_refused = |scope| library.refused.contains(&(group, scope));
                if !excluded.contains(&(probed.content(), group)) && !is_refused(Scope::All) {
                    layout.insert((group, Scope::All));
                    continue;
                }
                let mut others: Vec<_> = (users.get(&id).into_iter().flatten())
                    .map(|(pid, ..)| (*pid, &self.processes[pid]))
                    .filter(|(_, process)| !process.excludes(group))
                    .collect();
                others.sort_by_key(|(_, process)| process.incarnation);
                let others = others.iter().map(|(pid, process)| process.scope(*pid));
                // While any link exists, the kernel steps over a stray breakpoint, and it removes
                // that with the link. hipleak maps no runtime, so its own link costs nobody.
                let own = at_risk.contains(&probed.content()).then(Scope::own);
                let scopes = others.take(MOST_OWN_LINKS).chain(own);
                layout.extend(scopes.filter(|&it| !is_refused(it)).map(|it| (group, it)));
            }
            layouts.insert(id, layout);
        }
        layouts
    }

    fn account_pauses(&mut self, layouts: &HashMap<FileId, Layout>, elapsed: Duration) {
        for (&pid, process) in &mut self.processes {
            let scope = process.scope(pid);
            // Each paused family, with the cause and whether calls are being missed.
            let mut paused = BTreeMap::new();
            for used in &mut process.uses {
                let id = used.library();
                let Some(library) = id.and_then(|id| self.libraries.get(&id)) else {
                    continue;
                };
                let wanted = id.and_then(|id| layouts.get(&id));
                let mut is_whole = true;
                for &group in &library.groups {
                    let is_off = !library.covers(group, scope);
                    is_whole &= !is_off;
                    // Until its first links are on, a new process is merely late.
                    let is_late = used.awaits_links
                        && wanted.is_some_and(|wanted| {
                            wanted.contains(&(group, scope))
                                || wanted.contains(&(group, Scope::All))
                        });
                    let Some(family) = group else { continue };
                    let cause = match () {
                        () if process.debugger.stage != Stage::Untraced => PauseCause::Debugger,
                        () if process.account.is_throttled(family) => PauseCause::Budget,
                        () if !is_off || is_late => continue,
                        () if wanted.is_none() => PauseCause::Rewrite,
                        () => (process.pauses.get(&family).filter(|pause| pause.ongoing))
                            .map_or(PauseCause::Neighbour, |pause| pause.cause),
                    };
                    paused.entry(family).or_insert((cause, false)).1 |= is_off;
                }
                used.awaits_links &= !is_whole;
            }
            for (family, pause) in &mut process.pauses {
                pause.ongoing = paused.contains_key(family);
            }
            for (family, (cause, is_off)) in paused {
                let pause = process.pauses.entry(family).or_default();
                (pause.cause, pause.ongoing) = (cause, true);
                pause.seconds += f64::from(is_off) * elapsed.as_secs_f64();
            }
        }
    }
}
