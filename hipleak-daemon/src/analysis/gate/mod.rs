//! The rule of `hipleak run`: it follows a run's samples, and judges them once it has ended.

mod run;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use self::run::Run;
use super::tracker::Round;
use crate::analysis::verdict::gate::SHORTEST_RUN;
use crate::model::{Process, State};
use crate::text;

/// The result of a run. Its number is the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Clean = 0,
    Leak = 3,
    Inconclusive = 4,
    Failed = 5,
}

pub struct RunResult {
    pub outcome: Outcome,
    pub reason: String,
    /// Worst first.
    pub processes: Vec<Process>,
}

#[derive(Default)]
pub struct Gate {
    live: BTreeMap<u32, Run>,
    /// The ended processes that used a runtime for long enough, else the longest. Longest first.
    closed: Vec<Run>,
    /// How many ended too soon to be judged.
    brief: usize,
    /// Why some calls were not counted.
    blindness: Option<String>,
}

impl Gate {
    pub fn record(&mut self, now: f64, Round { snapshot, ended }: &Round) {
        let at = Duration::try_from_secs_f64(now).unwrap_or_default();
        for process in ended {
            if let Some(mut run) = self.live.remove(&process.pid) {
                run.latest.clone_from(process);
                self.close(run);
            }
        }
        for process in &snapshot.processes {
            if !process.resources.is_empty() {
                let run = self.live.entry(process.pid);
                run.or_insert_with(|| Run::open(at))
                    .record(at, process.clone());
            }
        }
        self.blindness = self.blindness.take().or_else(|| {
            snapshot
                .daemon
                .blind_spots()
                .next()
                .map(|spot| spot.to_string())
        });
    }

    fn close(&mut self, run: Run) {
        self.brief += usize::from(!run.is_long_enough());
        self.closed.push(run);
        self.closed.sort_by_key(|run| Reverse(run.length()));
        let long_enough = self.closed.partition_point(Run::is_long_enough);
        self.closed.truncate(long_enough.max(1));
    }

    /// `failure` says how the command failed, if it did.
    pub fn judge(mut self, failure: Option<String>) -> RunResult {
        for run in std::mem::take(&mut self.live).into_values() {
            self.close(run);
        }
        let longest = self.closed.first().map(Run::length);
        let mut processes: Vec<_> = self.closed.into_iter().map(Run::judge).collect();
        processes.sort_by_key(|process| Reverse(process.state));

        let doubt = self.blindness.or_else(|| late_rise(&processes));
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
        RunResult {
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
