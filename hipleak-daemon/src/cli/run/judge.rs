//! Records a run's samples, and rules on it once it has ended.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use crate::catalog::Resource;
use crate::export::report;
use crate::monitor::{self, Round};
use crate::snapshot::{Daemon, LibraryStatus, Loss, Process, ResourceUse, State};
use crate::text;
use crate::verdict::Unit;
use crate::verdict::gate::{Recording, SHORTEST_RUN};

/// The evidence is from the last sample with this much of the peak, since teardown destroys it.
const NEAR_PEAK: f64 = 0.95;

/// The result of a run. Its number is the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Clean = 0,
    Leak = 3,
    Inconclusive = 4,
    Failed = 5,
}

impl From<Outcome> for ExitCode {
    fn from(outcome: Outcome) -> Self {
        Self::from(outcome as u8)
    }
}

#[derive(Default)]
pub struct Judge {
    live: BTreeMap<u32, Case>,
    /// The ended processes that used a runtime for long enough, and the longest of the others.
    closed: Vec<Case>,
    daemon: Daemon,
    /// Why some calls were not counted.
    blindness: Option<String>,
}

/// One process, from its first counted call.
#[derive(Default)]
struct Case {
    latest: Process,
    first: Duration,
    last: Duration,
    /// The times of its samples, so that a resource that it uses later can start from zero.
    blank: Recording,
    series: BTreeMap<Resource, Series>,
}

struct Series {
    objects: Recording,
    bytes: Recording,
    peak: (u64, u64),
    evidence: ResourceUse,
}

impl Judge {
    pub fn record(&mut self, at: Duration, Round { snapshot, ended }: Round) {
        for process in ended {
            if let Some(case) = self.live.remove(&process.pid) {
                self.close(Case {
                    latest: process,
                    ..case
                });
            }
        }
        for process in snapshot
            .processes
            .into_iter()
            .filter(|process| !process.resources.is_empty())
        {
            self.live
                .entry(process.pid)
                .or_insert_with(|| Case {
                    first: at,
                    ..Case::default()
                })
                .record(at, process);
        }
        self.daemon = snapshot.daemon;
        self.blindness = self.blindness.take().or_else(|| blindness(&self.daemon));
    }

    fn close(&mut self, case: Case) {
        self.closed.push(case);
        self.closed.sort_by_key(|case| Reverse(case.length()));
        let long_enough = self
            .closed
            .partition_point(|case| case.length() >= SHORTEST_RUN);
        self.closed.truncate(long_enough.max(1));
    }

    pub fn rule(mut self, length: Duration, status: ExitStatus) -> Ruling {
        for case in std::mem::take(&mut self.live).into_values() {
            self.close(case);
        }
        let longest = self.closed.first().map(Case::length);
        let mut processes: Vec<_> = self.closed.into_iter().map(Case::judge).collect();
        processes.sort_by_key(|process| Reverse(process.state));

        let (shortest, length) = (SHORTEST_RUN.as_secs(), length.as_secs_f64());
        let doubt = self.blindness.or(match longest {
            None => Some("no call to a GPU runtime was seen".to_owned()),
            Some(longest) if longest < SHORTEST_RUN => {
                Some(format!("no process used a GPU runtime for {shortest} s (the longest: {:.1} s); run it for longer", longest.as_secs_f64()))
            }
            Some(_) => None,
        });
        let (outcome, reason) = if processes
            .first()
            .is_some_and(|worst| worst.state == State::Leaking)
        {
            (
                Outcome::Leak,
                format!(
                    "leak: a floor rose throughout the {} run",
                    text::duration(length)
                ),
            )
        } else if !status.success() {
            (Outcome::Failed, format!("the command failed ({status})"))
        } else if let Some(doubt) = doubt {
            (Outcome::Inconclusive, format!("inconclusive: {doubt}"))
        } else {
            (
                Outcome::Clean,
                format!(
                    "clean: no floor kept rising in the {} run",
                    text::duration(length)
                ),
            )
        };
        Ruling {
            outcome,
            reason,
            processes,
        }
    }
}

/// A run with uncounted calls is never clean.
fn blindness(daemon: &Daemon) -> Option<String> {
    let failed = daemon
        .libraries
        .iter()
        .find(|library| library.status == LibraryStatus::Failed && library.processes > 0);
    let crowded =
        daemon.unexported_processes > 0 || daemon.losses.get(&Loss::ProcessTableFull) > Some(&0);
    failed
        .map(|library| {
            format!(
                "{} could not be probed: {}",
                library.path,
                library.reason.as_deref().unwrap_or_default()
            )
        })
        .or_else(|| {
            crowded.then(|| "there were too many processes; raise --max-processes".to_owned())
        })
}

impl Case {
    fn length(&self) -> Duration {
        self.last.saturating_sub(self.first)
    }

    fn record(&mut self, at: Duration, mut process: Process) {
        for used in std::mem::take(&mut process.resources) {
            let level = (used.outstanding, used.outstanding_bytes.unwrap_or(0));
            let blank = || Series {
                objects: self.blank.clone(),
                bytes: self.blank.clone(),
                peak: level,
                evidence: used.clone(),
            };
            let series = self.series.entry(used.resource).or_insert_with(blank);
            series.objects.push(at.as_secs_f64(), level.0 as f64);
            series.bytes.push(at.as_secs_f64(), level.1 as f64);
            series.peak = (series.peak.0.max(level.0), series.peak.1.max(level.1));
            let is_near =
                |level: u64, peak: u64| peak > 0 && level as f64 >= NEAR_PEAK * peak as f64;
            if is_near(level.0, series.peak.0) || is_near(level.1, series.peak.1) {
                series.evidence = used;
            }
        }
        self.blank.push(at.as_secs_f64(), 0.0);
        (self.last, self.latest) = (at, process);
    }

    /// The process's evidence, with the gate's verdicts in place of the daemon's.
    fn judge(self) -> Process {
        let too_short = self.length() < SHORTEST_RUN;
        let judge = |series: Series| {
            let verdict = |recording: &Recording, unit| {
                if too_short {
                    Recording::default().judge(unit)
                } else {
                    recording.judge(unit)
                }
            };
            let (objects, bytes) = (
                verdict(&series.objects, Unit::Objects),
                verdict(&series.bytes, Unit::Bytes),
            );
            let worse = if bytes.state > objects.state {
                &bytes
            } else {
                &objects
            };
            ResourceUse {
                state: worse.state,
                reason: if too_short {
                    "The run was too short to judge.".to_owned()
                } else {
                    worse.reason.clone()
                },
                growth_per_second: objects.growth_per_second,
                bytes_growth_per_second: series
                    .evidence
                    .outstanding_bytes
                    .map(|_| bytes.growth_per_second),
                ..series.evidence
            }
        };
        let mut process = Process {
            resources: self.series.into_values().map(judge).collect(),
            forecasts: Vec::new(),
            ..self.latest
        };
        monitor::conclude(&mut process, |_| true);
        process
    }
}

pub struct Ruling {
    pub outcome: Outcome,
    reason: String,
    /// Worst first.
    processes: Vec<Process>,
}

impl Ruling {
    /// The verdict and the call sites, for standard error.
    pub fn words(&self) -> String {
        let mut words = String::new();
        for process in self
            .processes
            .iter()
            .filter(|process| process.state == State::Leaking)
        {
            words += &report::summary(process);
        }
        let _ = writeln!(words, "hipleak: {}", text::printable(&self.reason));
        words
    }

    /// The evidence about the worst process, or about the command if none used a runtime.
    pub fn worst(&self, pid: u32, command: &[OsString]) -> Process {
        let mut worst = self.processes.first().cloned().unwrap_or_else(|| {
            let name = command
                .first()
                .and_then(|program| Path::new(program).file_name())
                .unwrap_or_default();
            let now = monitor::unix_seconds();
            Process {
                pid,
                comm: text::printable(name.as_encoded_bytes()),
                started_at: now,
                observed_at: now,
                ..Process::default()
            }
        });
        worst.notes.insert(
            0,
            format!(
                "The result of `hipleak run`: {}",
                text::printable(&self.reason)
            ),
        );
        worst
    }
}
