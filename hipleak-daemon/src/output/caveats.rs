//! What an operator should know beside the figures: blind never reads as healthy.

use std::collections::{BTreeMap, BTreeSet};

use super::words::{self, counted, sentence};
use crate::model::{Daemon, LibraryStatus, Loss, Process, Snapshot};
use crate::text;

/// Who reads the caveats.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Whoever can reach the TCP port. They learn no paths.
    Network,
    /// Whoever may read the state folder.
    Operator,
}

/// What a caveat is about, gravest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Blind,
    Fault,
    Advisory,
    Paused,
    Note,
}

impl Topic {
    pub fn name(self) -> &'static str {
        match self {
            Self::Blind => "blind",
            Self::Fault => "fault",
            Self::Advisory => "advisory",
            Self::Paused => "paused",
            Self::Note => "note",
        }
    }
}

/// Every caveat, gravest first, each once.
pub fn list(snapshot: &Snapshot, audience: Audience) -> BTreeSet<(Topic, String)> {
    let daemon = &snapshot.daemon;
    let faults = words::faults(&daemon.faults)
        .map(|seen| (Topic::Fault, format!("The GPU driver has logged {seen}.")));
    libraries(daemon, audience)
        .into_iter()
        .chain(own_health(daemon))
        .chain(losses(daemon))
        .chain(faults)
        .chain(advisories(&snapshot.processes))
        .chain(pauses(&snapshot.processes))
        .collect()
}

fn libraries(daemon: &Daemon, audience: Audience) -> Vec<(Topic, String)> {
    let mut caveats = Vec::new();
    for library in &daemon.libraries {
        let name = words::release(library.runtime, &library.version);
        let users = counted(library.processes, "process");
        let (topic, fate) = match library.status {
            LibraryStatus::Failed => (Topic::Blind, "could not be probed"),
            LibraryStatus::Excluded => (Topic::Note, "is excluded from probing"),
            LibraryStatus::Attached => {
                let names: Vec<_> = library.disabled.keys().map(|r| r.name()).collect();
                if !names.is_empty() && library.processes > 0 {
                    let names = names.join(", ");
                    caveats.push((Topic::Note, format!("Not countable in {name}: {names}.")));
                }
                continue;
            }
        };
        let detail = match (audience, &library.reason) {
            (Audience::Network, _) => "`hipleak status` says why.".to_owned(),
            (Audience::Operator, Some(why)) if why.contains(&library.path) => sentence(why),
            (Audience::Operator, Some(why)) => format!("{}: {}", library.path, sentence(why)),
            (Audience::Operator, None) => library.path.clone(),
        };
        caveats.push((topic, format!("{name}, used by {users}, {fate}. {detail}")));
    }
    caveats
}

fn own_health(daemon: &Daemon) -> impl Iterator<Item = (Topic, String)> {
    let unexported = counted(daemon.unexported_processes, "traced process");
    let failures = counted(daemon.store_failures, "failure");
    [
        (
            !daemon.ready,
            Topic::Blind,
            "The probes are not all in place yet.".to_owned(),
        ),
        (
            daemon.unexported_processes > 0,
            Topic::Blind,
            format!("{unexported} did not fit the list. Raise `--max-processes`."),
        ),
        (
            daemon.entry_only,
            Topic::Note,
            "Calls are counted on entry only, so a call that fails counts too.".to_owned(),
        ),
        (
            daemon.ready && !daemon.kernel_log_readable,
            Topic::Note,
            "The kernel log cannot be read, so GPU faults go unseen.".to_owned(),
        ),
        (
            daemon.store_failures > 0,
            Topic::Note,
            format!("The state folder has had {failures}; hipleak's log has the cause."),
        ),
    ]
    .into_iter()
    .filter_map(|(applies, topic, words)| applies.then_some((topic, words)))
}

fn losses(daemon: &Daemon) -> impl Iterator<Item = (Topic, String)> {
    daemon.losses.iter().filter_map(|(loss, &lost)| {
        let (topic, noun, fate) = match loss {
            Loss::ProcessTableFull => (Topic::Blind, "call", "went uncounted: too many processes"),
            Loss::UnreadableHandle => (Topic::Blind, "handle", "could not be read"),
            Loss::HandleTableFull => (
                Topic::Blind,
                "object",
                "did not fit the handle table. Raise `--max-handles`",
            ),
            Loss::ThreadTableFull => (
                Topic::Note,
                "call",
                "had to be counted on entry only: too many threads",
            ),
            Loss::RingFull => (
                Topic::Note,
                "event",
                "did not fit the ring buffer. Call sites suffer; counts do not",
            ),
            // Sampling and a rescan make up for these.
            Loss::Stack | Loss::MappingNotice => return None,
        };
        (lost > 0).then(|| (topic, format!("{} {fate}.", counted(lost, noun))))
    })
}

/// Most releases have some, so these only name them. A report says what leaks, and the fix.
fn advisories(processes: &[Process]) -> impl Iterator<Item = (Topic, String)> {
    let mut affected = BTreeMap::<_, (BTreeSet<u32>, BTreeSet<&str>)>::new();
    for process in processes {
        for mapped in &process.runtimes {
            for advisory in &mapped.advisories {
                let (pids, ids) = affected
                    .entry((mapped.runtime, &mapped.version))
                    .or_default();
                pids.insert(process.pid);
                ids.insert(&advisory.id);
            }
        }
    }
    affected
        .into_iter()
        .map(|((runtime, version), (pids, ids))| {
            let words = format!(
                "{}, used by {}, may be affected by {}.",
                words::release(runtime, version),
                counted(pids.len() as u64, "process"),
                Vec::from_iter(ids).join(", "),
            );
            (Topic::Advisory, words)
        })
}

fn pauses(processes: &[Process]) -> impl Iterator<Item = (Topic, String)> {
    let mut paused = BTreeMap::<_, (u64, f64)>::new();
    for used in processes.iter().flat_map(|process| &process.resources) {
        if used.throttled || used.paused_seconds > 0.0 {
            let (users, longest) = paused.entry((used.resource, used.throttled)).or_default();
            *users += 1;
            *longest = longest.max(used.paused_seconds);
        }
    }
    paused.into_iter().map(|(key, (users, longest))| {
        let (resource, throttled) = key;
        let words = format!(
            "{resource} {} counted in windows in {} to keep the overhead budget: {} paused.",
            if throttled { "is" } else { "was" },
            counted(users, "process"),
            text::duration(longest),
        );
        (Topic::Paused, words)
    })
}
