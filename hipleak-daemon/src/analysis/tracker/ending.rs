//! The evidence about a process at its worst, and what its end makes of that.
//!
//! Teardown frees what leaked, so the last sample of a process is often its most innocent.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::process::Tracked;
use crate::analysis::diagnosis;
use crate::analysis::growth::Growth;
use crate::analysis::thresholds::{
    DEATH, LARGE, MATERIAL, NEGLIGIBLE, SHORTEST, TEARDOWN, Threshold,
};
use crate::catalog::Resource;
use crate::model::observation::Quantity;
use crate::model::{
    Cause, Death, Ending, ExitStatus, Finding, Limit, Process, State, Subject, Unit, Verdict,
};

/// How a process grew before it died, in units a second.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Pattern {
    pub quantities: BTreeMap<Quantity, f64>,
    pub resources: Vec<(Resource, Unit, f64)>,
    /// How many seconds it lived, and until when at least.
    pub life: f64,
    pub last_seen_at: f64,
}

pub struct Evidence {
    report: Process,
    /// On the tracker's clock.
    taken: f64,
    /// The amounts first, and then the counts, each runtime's after those of the one beneath.
    rising: Vec<Rising>,
    /// Whether an amount rose as a model's load does.
    is_loading: bool,
}

/// A series that rose by enough to matter.
struct Rising {
    subject: Subject,
    level: f64,
    growth: Growth,
    is_leak: bool,
}

impl Evidence {
    pub fn of(process: &Tracked, now: f64) -> Self {
        let (mut rising, mut is_loading) = (Vec::new(), false);
        let mut add = |subject, level, growth, is_leak| {
            rising.push(Rising {
                subject,
                level,
                growth,
                is_leak,
            });
        };
        for (&quantity, amount) in &process.footprint.amounts {
            let level = amount.value as f64;
            // On a nearly full GPU, a small share is all that there was room for.
            let left = process.footprint.left(quantity);
            let size = left.map_or(level, |left| left as f64 / NEGLIGIBLE);
            let enough = NEGLIGIBLE * size.clamp(NEGLIGIBLE * level, level);
            let matters = |it: &Growth| it.gain >= enough || amount.page().is_some();
            if let Some(growth) = amount.any_rise().filter(matters) {
                is_loading |= amount.is_load(&growth);
                add(Subject::Amount(quantity), level, growth, false);
            }
        }
        for (&resource, meter) in &process.meters {
            for unit in meter.units() {
                let (level, detector) = (meter.level_in(unit), meter.detector(unit));
                let is_leak = meter.state_in(unit) == State::Leaking;
                let matters = |it: &Growth| it.meets(&LARGE, unit) && it.gain >= NEGLIGIBLE * level;
                let of_leak = is_leak.then(|| detector.growth().unwrap_or_default());
                if let Some(growth) = detector.longest_rise().filter(matters).or(of_leak) {
                    add(Subject::Count(resource, unit), level, growth, is_leak);
                }
            }
        }
        Self {
            report: process.describe(),
            taken: now,
            rising,
            is_loading,
        }
    }

    /// This, unless `newer` shows no less or this is out of date.
    pub fn or_newer(self, newer: Self) -> Self {
        let still_rises = |was: &Rising| {
            (newer.rising.iter())
                .any(|is| is.subject == was.subject && is.level >= (1.0 - NEGLIGIBLE) * was.level)
        };
        let mut blamed = self.rising.iter().filter(|was| self.is_to_blame(was));
        let (was, is) = (self.report.is_grave(), newer.report.is_grave());
        let is_no_less = if was == is {
            blamed.all(still_rises)
        } else {
            is
        };
        if is_no_less || !self.is_valid(newer.taken) {
            newer
        } else {
            self
        }
    }

    pub fn is_valid(&self, now: f64) -> bool {
        now - self.taken <= TEARDOWN
    }

    /// The limit that refused allocations of a resource point to, if such memory had been rising.
    pub fn limit_behind(&self, refused: Resource) -> Option<Limit> {
        let (quantity, limit) = if refused.is_host_memory() {
            (Quantity::Memory, self.memory_limit())
        } else {
            (Quantity::Vram, Limit::Vram)
        };
        let rose = |subject| self.rising.iter().any(|it| it.subject == subject);
        let of_calls = Subject::Count(refused, Unit::Bytes);
        (rose(Subject::Amount(quantity)) || rose(of_calls)).then_some(limit)
    }

    fn memory_limit(&self) -> Limit {
        let nearest = self.nearest_limit(Quantity::Memory);
        nearest.map_or(Limit::HostMemory, |(limit, _)| limit)
    }

    /// With what was left under it.
    fn nearest_limit(&self, quantity: Quantity) -> Option<(Limit, u64)> {
        let limits = self.report.headroom.iter();
        let limits = limits.filter(|(limit, _)| limit.counts().contains(&quantity));
        limits.map(|(&it, &left)| (it, left)).min_by_key(|it| it.1)
    }

    /// `None` if it did not die of growth; else what it ran out of, where that is known.
    #[expect(
        clippy::option_option,
        reason = "two questions, the second only after the first"
    )]
    fn cause(&self, process: &Tracked, now: f64) -> Option<Option<Limit>> {
        if process.oom_killed {
            let in_memory = |it: &Rising| match it.subject {
                Subject::Amount(quantity) => Limit::HostMemory.counts().contains(&quantity),
                // The driver's own pages are in no amount of the process.
                Subject::Count(_, unit) => it.is_leak || unit == Unit::Bytes,
            };
            let grew = self.rising.iter().any(in_memory);
            return grew.then(|| Some(self.memory_limit()));
        }
        let (exit, refusals) = (process.exit?, &process.refusals);
        let refused = refusals.latest(now).and_then(|it| self.limit_behind(it));
        if exit.is_clean_stop() {
            // A program that reports the lack of memory may well exit with 0.
            let gave_up = exit == ExitStatus::Code(0) && refusals.was_last_act;
            return refused.filter(|_| gave_up).map(Some);
        }
        let reached = self.rising.iter().find_map(|it| {
            let Subject::Amount(quantity) = it.subject else {
                return None;
            };
            let (limit, left) = self.nearest_limit(quantity)?;
            let unseen = it.growth.high * (SHORTEST + now - self.taken);
            (left as f64 <= it.growth.peak_above(it.level) + unseen).then_some(limit)
        });
        let explains = |it: &Rising| it.is_leak || (it.is_large(&DEATH) && !self.is_loading);
        // Operators kill too, but so do systemd-oomd, the kubelet and Slurm near a limit.
        let grew = exit != ExitStatus::Signal(libc::SIGKILL) && self.rising.iter().any(explains);
        let limit = refused.or(reached);
        (limit.is_some() || grew).then_some(limit)
    }

    /// Whether a series is an amount, or a count that can account for what is being used up.
    fn is_to_blame(&self, rising: &Rising) -> bool {
        let Subject::Count(resource, _) = rising.subject else {
            return true;
        };
        let used = self.report.resource(resource);
        (rising.is_leak || !self.is_loading)
            && used.is_some_and(|used| diagnosis::can_account(used, &self.report))
    }

    /// Makes a death of the end, and a leak of each count that grew up to it and can account for it.
    fn record_death(&mut self, limit: Option<Limit>, process: &Tracked) -> Pattern {
        self.report.death.get_or_insert_default().limit = limit;
        let mut blamed = std::mem::take(&mut self.rising);
        blamed.retain(|it| self.is_to_blame(it));
        let (mut pattern, mut gains, mut most) = (Pattern::default(), Vec::new(), None);
        for it in &blamed {
            let gain = it.growth.gain_in(it.subject.unit());
            match it.subject {
                Subject::Amount(quantity) => {
                    pattern.quantities.insert(quantity, gain.per_second);
                    let ran_out = limit.is_some_and(|limit| limit.counts().contains(&quantity));
                    gains.extend((ran_out || it.is_large(&LARGE)).then_some((it.subject, gain)));
                }
                Subject::Count(resource, unit) => {
                    pattern.resources.push((resource, unit, gain.per_second));
                    let mut all = self.report.resources.iter_mut();
                    let used = all.find(|used| used.resource == resource);
                    if let Some(used) = used.filter(|used| used.state != State::Leaking) {
                        used.state = State::Leaking;
                        used.reason = Finding::Typed(Verdict::Fatal(gain));
                    }
                    // Bytes say more than objects, and a runtime more than the one beneath it.
                    if unit == Unit::Bytes
                        || most.is_none_or(|(_, before, _)| before == Unit::Objects)
                    {
                        most = Some((resource, unit, gain));
                    }
                }
            }
        }
        gains.extend(most.map(|(resource, unit, gain)| (Subject::Count(resource, unit), gain)));
        let (oom_killed, exit) = (process.oom_killed, process.exit);
        self.report.death = Some(Death {
            limit,
            resource: most.map(|(resource, ..)| resource),
            reason: Finding::Typed(Cause {
                oom_killed,
                exit,
                gains,
            }),
        });
        pattern.life = process.observed_at - process.started_at;
        pattern.last_seen_at = process.observed_at;
        pattern
    }
}

impl Rising {
    fn is_large(&self, threshold: &Threshold) -> bool {
        self.growth.meets(threshold, self.subject.unit())
            && self.growth.gain >= MATERIAL * self.level
    }
}

/// The last report of a process that was found gone at `at`, and its pattern if it died of growth.
pub fn conclude(process: &mut Tracked, at: f64, now: f64) -> (Process, Option<Pattern>) {
    let latest = Evidence::of(process, now);
    let mut report = latest.report.clone();
    let mut evidence = match process.evidence.take() {
        Some(earlier) => earlier.or_newer(latest),
        None => latest,
    };
    let cause = evidence.cause(process, now);
    let pattern = cause.map(|limit| evidence.record_death(limit, process));
    if evidence.report.is_grave() {
        report = Process {
            faults: report.faults,
            overhead_seconds: report.overhead_seconds,
            failed_allocations: report.failed_allocations,
            ..evidence.report
        };
    }
    let oom_killed = process.oom_killed;
    (report.ended, report.exit) = (Some(Ending { at, oom_killed }), process.exit);
    diagnosis::conclude(&mut report);
    (report, pattern)
}
