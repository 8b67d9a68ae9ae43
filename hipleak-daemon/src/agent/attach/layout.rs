//! Which links each library should have, and whose counts are paused under those that it has.
//!
//! The kernel cannot leave one process out of a file's links. So for as long as one must go
//! without some probes, each of the others gets links of its own for them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use super::debugger::Stage;
use super::links::{Group, Layout};
use super::registry::{Process, Registry};
use crate::collect::bpf::Scope;
use crate::collect::discovery::library::FileId;
use crate::model::observation::PauseCause;

/// Each call passes every process's link, so only this many processes of a file get their own.
const MOST_OWN_LINKS: usize = 128;

impl Process {
    fn excludes(&self, group: Group) -> bool {
        self.debugger.excludes_probes() || group.is_some_and(|it| self.account.is_paused(it))
    }
}

impl Registry {
    /// Whether all of a process's probes are on, or all are off.
    pub fn has_links(&self, pid: u32, process: &Process) -> Option<bool> {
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
    pub fn wanted_layouts(&self) -> HashMap<FileId, Layout> {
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

    /// Notes, for each process, which families are paused and for how long calls have been missed.
    pub fn account_pauses(&mut self, layouts: &HashMap<FileId, Layout>, elapsed: Duration) {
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
