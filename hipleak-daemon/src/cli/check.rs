//! `hipleak check`.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{SystemTime, UNIX_EPOCH};

use super::status::print;
use crate::model::{Process, Snapshot};
use crate::output::{Severity, words, workload_name};
use crate::server::{Name, STALE_AFTER, socket};
use crate::{store, text};

/// Says by its exit status whether running processes leak, for scripts and health checks
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Exit status: 0 fine, 3 leaking or heading for a limit, 6 about to run out, 4 cannot tell."
)]
pub struct Args {
    /// A pid, unit, pod, NAMESPACE/POD[/CONTAINER], container, job/ID or program; else all
    name: Option<Name>,

    /// Check only that the daemon is ready and does not hang, as /health does
    #[arg(long, env = "HIPLEAK_DAEMON", conflicts_with = "name", value_parser = clap::builder::FalseyValueParser::new())]
    daemon: bool,

    /// The daemon's state folder, which holds its socket
    #[arg(long, env = "HIPLEAK_STATE_DIR", value_name = "DIR", default_value = store::DEFAULT_DIR)]
    state_dir: PathBuf,
}

/// The exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Fine = 0,
    Leaking = 3,
    Unknown = 4,
    Critical = 6,
}

/// Prints a line for each finding, gravest first.
pub fn run(args: &Args) -> ExitCode {
    let fetched = match (&args.name, args.daemon) {
        (Some(name), _) => socket::fetch_named(&args.state_dir, name),
        // No process has this pid.
        (None, alone) => socket::fetch(&args.state_dir, alone.then_some(0)),
    };
    let now = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    let fresh = fetched.map_err(|error| error.to_string());
    let (outcome, lines) = match fresh.and_then(|snapshot| usable(snapshot, now.as_secs_f64())) {
        Err(why) => unknown(&why),
        Ok(_) if args.daemon => (Outcome::Fine, vec!["fine: the daemon is ready".to_owned()]),
        Ok(snapshot) => judge(snapshot, args.name.as_ref()),
    };
    let lines: String = lines
        .iter()
        .map(|line| text::printable(line) + "\n")
        .collect();
    // The status is the answer, even where the words cannot be written.
    if let Err(error) = print(&lines) {
        log::error!("{error:#}");
    }
    ExitCode::from(outcome as u8)
}

/// An old snapshot may show a process that has long been replaced, so nobody must act on it.
fn usable(snapshot: Snapshot, now: f64) -> Result<Snapshot, String> {
    let age = now - snapshot.taken_at;
    if age > STALE_AFTER.as_secs_f64() {
        Err(format!(
            "the daemon hangs: its figures are {} old",
            text::duration(age)
        ))
    } else if snapshot.daemon.ready {
        Ok(snapshot)
    } else {
        Err("the daemon is still starting".to_owned())
    }
}

fn judge(
    Snapshot {
        mut processes,
        daemon,
        ..
    }: Snapshot,
    name: Option<&Name>,
) -> (Outcome, Vec<String>) {
    if let Some(name) = name {
        processes = name.select(processes, |process| process);
    }
    processes.sort_by_key(|process| Reverse(Severity::of(process)));
    let findings: Vec<_> = processes.iter().filter_map(finding).collect();
    if !findings.is_empty() {
        let outcome = processes[0]
            .critical
            .map_or(Outcome::Leaking, |_| Outcome::Critical);
        return (outcome, findings);
    }
    let paused = processes.iter().find_map(|process| {
        let used = process.resources.iter().find(|used| used.throttled)?;
        Some(format!(
            "the probes for {} are paused in pid {}",
            used.resource, process.pid
        ))
    });
    let absent = (name.filter(|_| processes.is_empty())).map(|name| {
        format!("no running GPU process is called {name}; `hipleak report --list` has the names")
    });
    let blind = daemon.blind_spots().next().map(|spot| spot.to_string());
    if let Some(doubt) = blind.or(absent).or(paused) {
        return unknown(&doubt);
    }
    let traced = words::counted(processes.len() as u64, "process");
    (
        Outcome::Fine,
        vec![format!(
            "fine: {traced} traced, none leaking or about to run out"
        )],
    )
}

fn finding(process: &Process) -> Option<String> {
    let warned = process
        .forecasts
        .iter()
        .find(|next| Some(next.limit) == process.warning);
    let (label, what) = match words::exhaustion(process) {
        Some(urgent) => (Severity::Critical.name(), urgent),
        None if process.is_grave() => (
            Severity::of(process).name(),
            format!("leaks {}", words::subject(process)),
        ),
        None => ("warning", words::runs_out(warned?)),
    };
    let (name, pid) = (workload_name(&process.comm, &process.workload), process.pid);
    Some(format!("{label}: {name}, pid {pid}, {what}"))
}

fn unknown(why: &str) -> (Outcome, Vec<String>) {
    (Outcome::Unknown, vec![format!("unknown: {why}")])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::output::fixtures::{self, NOW};

    fn check(snapshot: &Snapshot, name: Option<&str>) -> (Outcome, Vec<String>) {
        judge(
            snapshot.clone(),
            name.map(|name| name.parse().unwrap()).as_ref(),
        )
    }

    #[test]
    fn the_gravest_finding_comes_first_and_outranks_any_doubt() {
        let mut host = fixtures::urgent_host();
        host.processes.reverse();
        let (outcome, lines) = check(&host, None);
        assert_eq!(outcome, Outcome::Critical);
        let expected = [
            "critical: vllm.service, pid 61002, runs out of VRAM in 29 s to 38 s (3.2 GiB to go)",
            "leaking: python3 (prod/chat-7d9f8-x2x4k), pid 48211, leaks hsa_signal",
        ];
        assert_eq!(lines, expected);
        assert_eq!(
            check(&host, Some("prod/chat-7d9f8-x2x4k")).0,
            Outcome::Leaking
        );
    }

    #[test]
    fn a_limit_that_is_days_away_is_a_finding_though_no_object_leaks() {
        let mut host = fixtures::urgent_host();
        host.processes.retain(|process| process.warning.is_some());
        host.processes[0].state = crate::model::State::Stable;
        let line = "warning: python3 (prod/chat-7d9f8-x2x4k), pid 48211, runs out of cgroup memory in 2.2 h to 2.9 h (1.0 GiB to go)";
        assert_eq!(
            check(&host, None),
            (Outcome::Leaking, vec![line.to_owned()])
        );
    }

    #[test]
    fn fine_is_said_only_of_what_is_seen() {
        let mut host = fixtures::urgent_host();
        assert_eq!(check(&host, Some("train")).0, Outcome::Unknown);
        host.daemon.libraries.clear();
        let outcomes = ["train", "llama-server", "typo"].map(|name| check(&host, Some(name)).0);
        assert_eq!(
            outcomes,
            [Outcome::Fine, Outcome::Unknown, Outcome::Unknown]
        );
        // The dead are still listed, and must not get a successor restarted.
        host.processes.clear();
        assert_eq!(check(&host, None).0, Outcome::Fine);
    }

    #[test]
    fn an_old_or_early_snapshot_tells_nothing() {
        assert!(usable(fixtures::urgent_host(), NOW + 35.0).is_ok());
        assert!(
            usable(fixtures::urgent_host(), NOW + 60.0)
                .unwrap_err()
                .contains("60 s old")
        );
        assert!(
            usable(Snapshot::default(), 0.0)
                .unwrap_err()
                .contains("starting")
        );
    }
}
