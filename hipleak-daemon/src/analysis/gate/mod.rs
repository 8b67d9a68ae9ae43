//! The rule of `hipleak run`: it follows a run's samples, and judges them once it has ended.
//!
//! `verdict::gate` judges one series, `process` one process, and this module the run as a whole.

pub mod compare;
mod process;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use self::process::Followed;
use super::tracker::Round;
use super::verdict::gate::SHORTEST_RUN;
use crate::catalog::Runtime;
use crate::model::{Check, FailOn, Outcome, Process, Run, State};
use crate::text::{self, duration};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// Whether the processes were running before, and will go on. So they need make no call, and
    /// have no teardown.
    pub attached: bool,
    pub fail_on: Vec<FailOn>,
}

/// What a run has tested.
#[derive(Clone, Debug, Default)]
pub struct Tested {
    /// Each with its version.
    pub runtimes: BTreeSet<(Runtime, String)>,
    pub seconds: f64,
    pub calls: u64,
    /// The slowest leak of objects that would have shown in any process that worked.
    pub smallest_leak_per_second: Option<f64>,
}

pub struct RunResult {
    pub outcome: Outcome,
    pub reason: String,
    pub tested: Tested,
    /// Worst first, and then busiest. Each has its `run`.
    pub processes: Vec<Process>,
}

#[derive(Default)]
pub struct Gate {
    pub options: Options,
    live: BTreeMap<u32, Followed>,
    /// The ended processes that used a runtime for long enough.
    ended: Vec<Process>,
    /// How many ended too soon to be judged, and the longest of those.
    brief: (usize, Option<Process>),
    /// Its calls are those of the ended processes.
    tested: Tested,
    /// Why some calls were not counted.
    blindness: Option<String>,
}

impl Gate {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            ..Self::default()
        }
    }

    /// `now` is in seconds since the first sample.
    pub fn record(&mut self, now: f64, Round { snapshot, ended }: &Round) {
        self.tested.seconds = now;
        for process in ended {
            if let Some(mut followed) = self.live.remove(&process.pid) {
                followed.latest.clone_from(process);
                self.close(&followed);
            }
        }
        for process in &snapshot.processes {
            let versions = process.runtimes.iter();
            (self.tested.runtimes)
                .extend(versions.map(|info| (info.runtime, info.version.clone())));
            if let Some(used) = process.resources.iter().find(|used| used.throttled) {
                self.blindness.get_or_insert_with(|| {
                    format!(
                        "counting {} was paused to spare the process; lighten its load",
                        used.resource
                    )
                });
            }
            if self.options.attached || !process.resources.is_empty() {
                let followed = self.live.entry(process.pid);
                let followed = followed.or_insert_with(|| Followed::new(now));
                followed.record(now, process, &self.options);
            }
        }
        let blind_spot = || Some(snapshot.daemon.blind_spots().next()?.to_string());
        self.blindness = self.blindness.take().or_else(blind_spot);
    }

    fn close(&mut self, followed: &Followed) {
        let process = followed.judge(&self.options);
        self.tested.calls += run(&process).calls;
        if is_long_enough(run(&process).seconds) {
            self.ended.push(process);
        } else {
            let (count, longest) = &mut self.brief;
            let both = longest.take().into_iter().chain([process]);
            *longest = both.max_by(|a, b| run(a).seconds.total_cmp(&run(b).seconds));
            *count += 1;
        }
    }

    /// The result if the run ended now. `failure` says how the program failed, if it did.
    pub fn judge(&self, failure: Option<String>) -> RunResult {
        let mut all = Self {
            ended: self.ended.clone(),
            brief: self.brief.clone(),
            tested: self.tested.clone(),
            ..Self::new(self.options.clone())
        };
        self.live.values().for_each(|followed| all.close(followed));
        let (mut processes, (brief, longest), mut tested) = (all.ended, all.brief, all.tested);
        if processes.is_empty() {
            processes.extend(longest);
        }
        processes.sort_by_key(|process| {
            let (run, state) = (run(process), worst(process).map(|check| check.state));
            let worked = run.smallest_leak_per_second.is_some();
            Reverse((state.unwrap_or_default(), worked, run.calls))
        });
        let smallest = processes
            .iter()
            .filter_map(|p| run(p).smallest_leak_per_second);
        tested.smallest_leak_per_second = smallest.reduce(f64::max);

        let doubt = self
            .blindness
            .clone()
            .or_else(|| doubt(&processes, &tested));
        let (outcome, reason) = match (leak(&processes), failure, doubt) {
            (Some(leak), Some(failure), _) => (Outcome::Leak, format!("{leak}, and {failure}")),
            (Some(leak), ..) => (Outcome::Leak, leak),
            (_, Some(failure), _) => (Outcome::Failed, failure),
            (.., Some(doubt)) => (Outcome::Inconclusive, format!("inconclusive: {doubt}")),
            _ => (Outcome::Clean, clean(&processes, brief)),
        };
        for run in processes.iter_mut().flat_map(|process| &mut process.run) {
            (run.outcome, run.reason) = (outcome, text::printable(&reason));
        }
        RunResult {
            outcome,
            reason,
            tested,
            processes,
        }
    }
}

fn run(process: &Process) -> &Run {
    process.run.as_deref().expect("a judged process has a run")
}

fn worst(process: &Process) -> Option<&Check> {
    run(process).checks.first()
}

fn is_long_enough(seconds: f64) -> bool {
    seconds >= SHORTEST_RUN.as_secs_f64()
}

fn leak(processes: &[Process]) -> Option<String> {
    let leaks = |process: &Process| worst(process).is_some_and(|c| c.state == State::Leaking);
    let leakers = &processes[..processes.partition_point(leaks)];
    let what = if leakers.iter().any(|p| p.state == State::Leaking) {
        "counts"
    } else {
        &worst(leakers.first()?)?.name
    };
    Some(format!("leak: {what} kept rising in {}", so_many(leakers)))
}

/// Why a run that shows no leak is not clean, and what would settle it.
fn doubt(processes: &[Process], tested: &Tested) -> Option<String> {
    let Some(first) = processes.first().map(run) else {
        return Some("no call to a GPU runtime was seen".to_owned());
    };
    if !is_long_enough(first.seconds) {
        return Some(format!(
            "no process used a GPU runtime for {} s (the longest: {:.1} s); run it for longer",
            SHORTEST_RUN.as_secs(),
            first.seconds
        ));
    }
    if tested.smallest_leak_per_second.is_none() {
        let idle = "the program was idle in the run's second half; keep it busy to the end, with \
                    calls that make objects or with 1% of a core or more";
        return Some(idle.to_owned());
    }
    let runs = processes.iter().map(run);
    let checks = runs.flat_map(|run| run.checks.iter().map(move |check| (check, run.seconds)));
    let needs = checks.filter_map(|(check, had)| Some((check, had, check.seconds_needed?)));
    let (check, had, needed) = needs.max_by(|a, b| a.2.total_cmp(&b.2))?;
    Some(format!(
        "{} rose, but a warm-up or a pool could explain that; run it for longer ({}), or {:.0} \
         times as busy",
        check.name,
        duration(needed),
        needed / had
    ))
}

fn clean(processes: &[Process], brief: usize) -> String {
    let longest = processes.iter().map(|p| run(p).seconds).fold(0.0, f64::max);
    let (judged, longest) = (so_many(processes), duration(longest));
    let clean = format!("clean: no count kept rising in {judged} over {longest}");
    match brief {
        0 => clean,
        _ => format!("{clean}; {brief} more ended too soon to be judged"),
    }
}

fn so_many(processes: &[Process]) -> String {
    match processes.len() {
        1 => "1 process".to_owned(),
        count => format!("{count} processes"),
    }
}
