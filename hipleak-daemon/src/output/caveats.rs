//! What an operator should know beside the figures: blind never reads as healthy.

use std::collections::{BTreeMap, BTreeSet};

use super::words::{self, counted, sentence};
use crate::model::{BlindSpot, Daemon, Library, LibraryStatus, Loss, Process, Snapshot};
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
    Stale,
    Note,
}

impl Topic {
    pub fn name(self) -> &'static str {
        match self {
            Self::Blind => "blind",
            Self::Fault => "fault",
            Self::Advisory => "advisory",
            Self::Paused => "paused",
            Self::Stale => "stale",
            Self::Note => "note",
        }
    }
}

/// Every caveat, gravest first, each once.
pub fn list(snapshot: &Snapshot, audience: Audience) -> BTreeSet<(Topic, String)> {
    let daemon = &snapshot.daemon;
    let faults = words::faults(&daemon.faults)
        .map(|seen| (Topic::Fault, format!("The GPU driver has logged {seen}.")));
    (daemon.blind_spots().map(|spot| blind_spot(spot, audience)))
        .chain(
            notes(daemon, audience)
                .into_iter()
                .map(|words| (Topic::Note, words)),
        )
        .chain(faults)
        .chain(collectors(daemon))
        .chain(advisories(&snapshot.processes))
        .chain(pauses(&snapshot.processes))
        .collect()
}

fn blind_spot(spot: BlindSpot, audience: Audience) -> (Topic, String) {
    let words = match spot {
        BlindSpot::Library(library) => unprobed(library, audience),
        // The library's other resources are still judged.
        BlindSpot::Resources(library) => {
            let name = words::release(library.runtime, &library.version);
            let names: Vec<_> = library.disabled.keys().map(|r| r.name()).collect();
            return (
                Topic::Note,
                format!("Not countable in {name}: {}.", names.join(", ")),
            );
        }
        BlindSpot::NotReady => "The probes are not all in place yet.".to_owned(),
        BlindSpot::Unlisted(count) => {
            let processes = counted(count, "traced process");
            format!("{processes} did not fit the list. Raise `--max-processes`.")
        }
        BlindSpot::Calls(count) => {
            format!(
                "{} went uncounted: too many processes.",
                counted(count, "call")
            )
        }
    };
    (Topic::Blind, words)
}

fn unprobed(library: &Library, audience: Audience) -> String {
    let name = words::release(library.runtime, &library.version);
    let users = counted(library.processes, "process");
    let fate = match library.status {
        LibraryStatus::Excluded => "is excluded from probing",
        _ => "could not be probed",
    };
    let detail = match (audience, &library.reason) {
        (Audience::Network, _) => "`hipleak status` says why.".to_owned(),
        (Audience::Operator, Some(why)) if why.contains(&library.path) => sentence(why),
        (Audience::Operator, Some(why)) => format!("{}: {}", library.path, sentence(why)),
        (Audience::Operator, None) => library.path.clone(),
    };
    format!("{name}, used by {users}, {fate}. {detail}")
}

fn collectors(daemon: &Daemon) -> impl Iterator<Item = (Topic, String)> {
    let failing = (daemon.collectors.iter()).filter(|(_, work)| !work.success && work.failures > 0);
    failing.map(|(name, work)| {
        let times = counted(work.failures, "time");
        (
            Topic::Stale,
            format!(
                "The collector `{name}` has failed or hung {times}, so its figures may be old."
            ),
        )
    })
}

/// What costs detail, and hides no leak.
fn notes(daemon: &Daemon, audience: Audience) -> Vec<String> {
    let mut notes: Vec<_> = (daemon.libraries.iter())
        .filter(|file| file.status != LibraryStatus::Attached && file.blind_spot().is_none())
        .map(|file| unprobed(file, audience))
        .chain(daemon.losses.iter().filter_map(loss))
        .collect();
    if daemon.entry_only {
        notes.push("Calls are counted on entry only, so a call that fails counts too.".into());
    }
    if daemon.ready && !daemon.kernel_log_readable {
        notes.push("The kernel log cannot be read, so GPU faults go unseen.".into());
    }
    if daemon.store_failures > 0 {
        let failures = counted(daemon.store_failures, "failure");
        notes.push(format!(
            "The state folder has had {failures}; hipleak's log has the cause."
        ));
    }
    notes
}

fn loss((cause, &lost): (&Loss, &u64)) -> Option<String> {
    let (noun, fate) = match cause {
        Loss::UnreadableHandle => ("handle", "could not be read"),
        Loss::HandleTableFull => (
            "object",
            "did not fit the handle table. Raise `--max-handles`",
        ),
        Loss::ThreadTableFull => ("call", "had to be counted on entry only: too many threads"),
        Loss::RingFull => (
            "event",
            "did not fit the ring buffer. Call sites suffer; counts do not",
        ),
        // Sampling and a rescan make up for the first two, and the last is a blind spot.
        Loss::Stack | Loss::MappingNotice | Loss::ProcessTableFull => return None,
    };
    (lost > 0).then(|| format!("{} {fate}.", counted(lost, noun)))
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
            "{resource} {} paused in {}: {} uncounted.",
            if throttled { "is" } else { "was" },
            counted(users, "process"),
            text::duration(longest),
        );
        (Topic::Paused, words)
    })
}
