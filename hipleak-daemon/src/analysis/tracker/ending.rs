//! The evidence about a process at its worst, and what its end makes of that.
//!
//! Teardown frees what leaked, so the last sample of a process is often its most innocent.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::process::Tracked;
use crate::analysis::diagnosis;
use crate::analysis::growth::Growth;
use crate::analysis::thresholds::{DEATH, LARGE, MATERIAL, NEGLIGIBLE, SHORTEST, TEARDOWN};
use crate::catalog::Resource;
use crate::model::observation::{Headroom, Quantity};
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
    unit: Unit,
    level: f64,
    growth: Growth,
    is_leak: bool,
    /// The nearest limit on an amount.
    headroom: Option<Headroom>,
}

impl Evidence {
    pub fn of(process: &Tracked, now: f64) -> Self {
        let (mut rising, mut is_loading) = (Vec::new(), false);
        for (&quantity, amount) in &process.footprint.amounts {
            let (unit, level, headroom) = (
                quantity.unit(),
                amount.value as f64,
                process.footprint.nearest(quantity),
            );
            // On a nearly full GPU, a small share is all that there was room for.
            let left = headroom.map_or(level, |room| room.left as f64 / NEGLIGIBLE);
            let enough = NEGLIGIBLE * left.clamp(NEGLIGIBLE * level, level);
            if let Some(growth) = amount
                .any_rise(unit)
                .filter(|it| it.gain >= enough || amount.page().is_some())
            {
                is_loading |= amount.is_load(&growth);
                let subject = Subject::Amount(quantity);
                rising.push(Rising {
                    subject,
                    unit,
                    level,
                    growth,
                    is_leak: false,
                    headroom,
                });
            }
        }
        for (&resource, meter) in &process.meters {
            for unit in meter.units() {
                let (level, is_leak) =
                    (meter.level_in(unit), meter.state_in(unit) == State::Leaking);
                let is_large =
                    |it: &Growth| it.meets(&LARGE, unit) && it.gain >= NEGLIGIBLE * level;
                let growth = meter
                    .longest_rise_in(unit)
                    .filter(is_large)
                    .or(meter.growth_in(unit).filter(|_| is_leak));
                if let Some(growth) = growth.or(is_leak.then(Growth::default)) {
                    let subject = Subject::Count(resource, unit);
                    rising.push(Rising {
                        subject,
                        unit,
                        level,
                        growth,
                        is_leak,
                        headroom: None,
                    });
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
        let is_no_less = newer.report.is_grave() >= self.report.is_grave()
            && self
                .rising
                .iter()
                .filter(|was| self.is_to_blame(was))
                .all(still_rises);
        let is_graver = newer.report.is_grave() && !self.report.is_grave();
        if is_no_less || is_graver || !self.is_valid(newer.taken) {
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
        let quantity = if refused.is_host_memory() {
            Quantity::Memory
        } else {
            Quantity::Vram
        };
        let fills = |it: &Rising| {
            [
                Subject::Amount(quantity),
                Subject::Count(refused, Unit::Bytes),
            ]
            .contains(&it.subject)
        };
        self.rising
            .iter()
            .any(fills)
            .then(|| self.limit_on(quantity))
    }

    fn limit_on(&self, quantity: Quantity) -> Limit {
        let left = |limit| {
            self.report
                .headroom
                .get(&limit)
                .copied()
                .unwrap_or(u64::MAX)
        };
        match quantity {
            Quantity::Memory if left(Limit::CgroupMemory) < left(Limit::HostMemory) => {
                Limit::CgroupMemory
            }
            Quantity::Memory => Limit::HostMemory,
            _ => Limit::Vram,
        }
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
            return self
                .rising
                .iter()
                .any(in_memory)
                .then(|| Some(self.limit_on(Quantity::Memory)));
        }
        let exit = process.exit?;
        let refused = process
            .refusals
            .latest(now)
            .and_then(|it| self.limit_behind(it));
        if exit.is_clean_stop() {
            // A program that reports the lack of memory may well exit with 0.
            return refused
                .filter(|_| exit == ExitStatus::Code(0) && process.refusals.was_last_act)
                .map(Some);
        }
        let reached = self.rising.iter().find_map(|it| {
            let reach =
                it.growth.peak_above(it.level) + it.growth.high * (SHORTEST + now - self.taken);
            Some(it.headroom.filter(|room| room.left as f64 <= reach)?.limit)
        });
        let explains = |it: &Rising| {
            it.is_leak || (it.is_large() && it.growth.meets(&DEATH, it.unit) && !self.is_loading)
        };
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
        let mut used = self
            .report
            .resources
            .iter()
            .filter(|used| used.resource == resource);
        (rising.is_leak || !self.is_loading)
            && used.any(|used| diagnosis::can_account(used, &self.report))
    }

    /// Makes a death of the end, and a leak of each count that grew up to it and can account for it.
    fn record_death(&mut self, limit: Option<Limit>, process: &Tracked) -> Pattern {
        self.report.death = Some(Death {
            limit,
            ..Death::default()
        });
        self.rising = std::mem::take(&mut self.rising)
            .into_iter()
            .filter(|it| self.is_to_blame(it))
            .collect();
        let (mut pattern, mut gains, mut most) = (Pattern::default(), Vec::new(), None);
        for it in &self.rising {
            let gain = it.growth.gain_in(it.unit);
            match it.subject {
                Subject::Amount(quantity) => {
                    pattern.quantities.insert(quantity, gain.per_second);
                    let ran_out = limit.is_some_and(|limit| limit.counts().contains(&quantity));
                    gains.extend((ran_out || it.is_large()).then_some((it.subject, gain)));
                }
                Subject::Count(resource, unit) => {
                    pattern.resources.push((resource, unit, gain.per_second));
                    let all = self.report.resources.iter_mut();
                    for used in
                        all.filter(|used| used.resource == resource && used.state != State::Leaking)
                    {
                        (used.state, used.reason) =
                            (State::Leaking, Finding::Typed(Verdict::Fatal(gain)));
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
        Pattern {
            life: process.observed_at - process.started_at,
            last_seen_at: process.observed_at,
            ..pattern
        }
    }
}

impl Rising {
    fn is_large(&self) -> bool {
        self.growth.meets(&LARGE, self.unit) && self.growth.gain >= MATERIAL * self.level
    }
}

/// The last report of a process that was found gone at `at`, and its pattern if it died of growth.
pub fn conclude(process: &mut Tracked, at: f64, now: f64) -> (Process, Option<Pattern>) {
    let latest = Evidence::of(process, now);
    let last_sample = latest.report.clone();
    let mut evidence = match process.evidence.take() {
        Some(earlier) => earlier.or_newer(latest),
        None => latest,
    };
    let pattern = evidence
        .cause(process, now)
        .map(|limit| evidence.record_death(limit, process));
    let (faults, overhead_seconds) = (last_sample.faults.clone(), last_sample.overhead_seconds);
    let mut report = Process {
        ended: Some(Ending {
            at,
            oom_killed: process.oom_killed,
        }),
        exit: process.exit,
        failed_allocations: process.refusals.total(),
        faults,
        overhead_seconds,
        ..if evidence.report.is_grave() {
            evidence.report
        } else {
            last_sample
        }
    };
    diagnosis::conclude(&mut report);
    (report, pattern)
}
