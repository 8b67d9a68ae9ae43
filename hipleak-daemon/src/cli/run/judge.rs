//! Records a run's samples, and rules on it once it has ended.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::process::ExitStatus;
use std::time::Duration;

use super::case::Case;
use super::ruling::{Outcome, Ruling};
use crate::agent::Round;
use crate::analysis::verdict::gate::SHORTEST_RUN;
use crate::model::{Daemon, Library, LibraryStatus, Loss, Process, State};
use crate::text;

#[derive(Default)]
pub struct Judge {
    live: BTreeMap<u32, Case>,
    /// The ended processes that used a runtime for long enough, else the longest. Longest first.
    closed: Vec<Case>,
    /// How many ended too soon to be judged.
    brief: usize,
    /// Why some calls were not counted.
    blindness: Option<String>,
}

impl Judge {
    pub fn record(&mut self, at: Duration, Round { snapshot, ended }: Round) {
        for process in ended {
            if let Some(mut case) = self.live.remove(&process.pid) {
                case.latest = process;
                self.close(case);
            }
        }
        for process in snapshot.processes {
            if !process.resources.is_empty() {
                let case = self.live.entry(process.pid);
                case.or_insert_with(|| Case::open(at)).record(at, process);
            }
        }
        self.blindness = self
            .blindness
            .take()
            .or_else(|| blindness(&snapshot.daemon));
    }

    fn close(&mut self, case: Case) {
        self.brief += usize::from(!case.is_long_enough());
        self.closed.push(case);
        self.closed.sort_by_key(|case| Reverse(case.length()));
        let long_enough = self.closed.partition_point(Case::is_long_enough);
        self.closed.truncate(long_enough.max(1));
    }

    pub fn rule(mut self, status: ExitStatus) -> Ruling {
        for case in std::mem::take(&mut self.live).into_values() {
            self.close(case);
        }
        let longest = self.closed.first().map(Case::length);
        let mut processes: Vec<_> = self.closed.into_iter().map(Case::judge).collect();
        processes.sort_by_key(|process| Reverse(process.state));

        let doubt = self.blindness.or_else(|| late_rise(&processes));
        let failure = (!status.success()).then(|| format!("the command failed ({status})"));
        let (outcome, reason) = match (leak(&processes), failure, doubt, longest) {
            (Some(leak), Some(failure), ..) => (Outcome::Leak, format!("{leak}, and {failure}")),
            (Some(leak), ..) => (Outcome::Leak, leak),
            (_, Some(failure), ..) => (Outcome::Failed, failure),
            (_, _, Some(doubt), _) => inconclusive(&doubt),
            (.., None) => inconclusive("no call to a GPU runtime was seen"),
            (.., Some(longest)) if longest < SHORTEST_RUN => inconclusive(&format!(
                "no process used a GPU runtime for {} s (the longest: {:.1} s); run it for longer",
                SHORTEST_RUN.as_secs(),
                longest.as_secs_f64()
            )),
            (.., Some(longest)) => (Outcome::Clean, clean(processes.len(), longest, self.brief)),
        };
        Ruling {
            outcome,
            reason,
            processes,
        }
    }
}

fn leak(processes: &[Process]) -> Option<String> {
    let leakers = processes.partition_point(|process| process.state == State::Leaking);
    (leakers > 0).then(|| format!("leak: counts kept rising in {}", so_many(leakers)))
}

fn late_rise(processes: &[Process]) -> Option<String> {
    let words = "a count began to rise late and was still rising at the end; run it for longer";
    (processes.first()?.state == State::Growing).then(|| words.to_owned())
}

fn inconclusive(doubt: &str) -> (Outcome, String) {
    (Outcome::Inconclusive, format!("inconclusive: {doubt}"))
}

fn clean(judged: usize, longest: Duration, brief: usize) -> String {
    let (judged, longest) = (so_many(judged), text::duration(longest.as_secs_f64()));
    let clean = format!("clean: no count kept rising in {judged} over {longest}");
    match brief {
        0 => clean,
        _ => format!("{clean}; {brief} more ended too soon to be judged"),
    }
}

fn so_many(processes: usize) -> String {
    format!(
        "{processes} process{}",
        if processes == 1 { "" } else { "es" }
    )
}

/// A run with uncounted calls is never clean.
fn blindness(daemon: &Daemon) -> Option<String> {
    let flaw = |library: &Library| {
        if library.status == LibraryStatus::Failed {
            let reason = library.reason.as_deref().unwrap_or_default();
            return Some(format!("{} could not be probed: {reason}", library.path));
        }
        let (resource, reason) = library.disabled.first_key_value()?;
        Some(format!("{resource} is not counted: {reason}"))
    };
    let in_use = daemon
        .libraries
        .iter()
        .filter(|library| library.processes > 0);
    let crowded =
        daemon.unexported_processes > 0 || daemon.losses.get(&Loss::ProcessTableFull) > Some(&0);
    let crowded =
        crowded.then(|| "there were too many processes; raise --max-processes".to_owned());
    in_use.filter_map(flaw).chain(crowded).next()
}
