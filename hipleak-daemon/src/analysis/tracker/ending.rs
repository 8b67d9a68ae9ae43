//! The evidence about a process at its worst, and what its end makes of that.
//!
//! Teardown frees what leaked, so the last sample of a process is often its most innocent.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::process::Tracked;
use crate::analysis::diagnosis;
use crate::analysis::steady::Rise;
use crate::analysis::verdict::Growth;
use crate::catalog::Resource;
use crate::model::observation::{Headroom, Quantity};
use crate::model::{Death, Ending, ExitStatus, Limit, Process, State, Unit};
use crate::text;

/// Evidence speaks for an end that comes within so many seconds.
const VALID_FOR: f64 = 300.0;
/// An amount that falls below this share of its peak is being torn down.
const NEAR_PEAK: f64 = 0.95;
/// A rise is a cause of death only if it made this share of its amount.
const LEAST_SHARE: f64 = 0.05;
/// Where no limit is known to be near, it must have made this share, over so many seconds.
const LARGE_SHARE: f64 = 0.25;
const LONG: f64 = 120.0;
/// A limit was reached if it was so many seconds away when last read.
const REACHED_WITHIN: f64 = 30.0;
/// Less than this is a warm-up's, whatever else happens.
const MANY_OBJECTS: f64 = 200.0;
const MANY_BYTES: f64 = 64.0 * 1024.0 * 1024.0;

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
    pub taken: f64,
    rises: Vec<Risen>,
    growths: Vec<Grown>,
}

/// An amount that rose steadily.
struct Risen {
    quantity: Quantity,
    amount: f64,
    rise: Rise,
    room: Option<Headroom>,
}

/// A count, or its bytes, that grew.
struct Grown {
    resource: Resource,
    unit: Unit,
    level: f64,
    growth: Growth,
    leaking: bool,
}

impl Evidence {
    pub fn of(process: &Tracked, now: f64) -> Self {
        let footprint = &process.footprint;
        let rises = footprint.figures.iter().filter_map(|(&quantity, figure)| {
            let (amount, room) = (figure.amount as f64, footprint.nearest(quantity));
            let rise = figure.marks.rises().next()?;
            // On a nearly full GPU, a small share is all that there was room for.
            let enough =
                (LEAST_SHARE * amount).min(room.map_or(f64::INFINITY, |room| room.left as f64));
            (rise.gain >= enough.max(amount / 1000.0)).then_some(Risen {
                quantity,
                amount,
                rise,
                room,
            })
        });
        let growths = process.meters.iter().flat_map(|(&resource, meter)| {
            meter.units().map(move |unit| Grown {
                resource,
                unit,
                level: meter.level_in(unit),
                growth: meter.growth_in(unit),
                leaking: meter.state_in(unit) == State::Leaking,
            })
        });
        Self {
            report: process.describe(),
            taken: now,
            rises: rises.collect(),
            growths: growths
                .filter(|grown| grown.leaking || grown.growth.per_second > 0.0)
                .collect(),
        }
    }

    /// This, unless `newer` shows no less or this is out of date.
    pub fn or_newer(self, newer: Self) -> Self {
        let still_rises = |was: &Risen| {
            (newer.rises.iter())
                .any(|is| is.quantity == was.quantity && is.amount >= NEAR_PEAK * was.amount)
        };
        let still_grows = |was: &Grown| {
            newer.growths.iter().any(|is| {
                (is.resource, is.unit) == (was.resource, was.unit)
                    && is.level >= NEAR_PEAK * was.level
            })
        };
        let is_no_less = newer.report.is_grave() >= self.report.is_grave()
            && self.rises.iter().all(still_rises)
            && self
                .growths
                .iter()
                .filter(|was| was.is_large())
                .all(still_grows);
        let is_graver = newer.report.is_grave() && !self.report.is_grave();
        if is_no_less || is_graver || !self.is_valid(newer.taken) {
            newer
        } else {
            self
        }
    }

    pub fn is_valid(&self, now: f64) -> bool {
        now - self.taken <= VALID_FOR
    }

    /// The limit that refused allocations of a resource point to, if such memory had been rising.
    pub fn limit_behind(&self, refused: Resource) -> Option<Limit> {
        let on_host = ["host", "registered"]
            .iter()
            .any(|word| refused.name().contains(word));
        let quantity = if on_host {
            Quantity::Memory
        } else {
            Quantity::Vram
        };
        let risen = self.rises.iter().find(|risen| risen.quantity == quantity);
        let counted = self
            .growths
            .iter()
            .any(|grown| grown.unit == Unit::Bytes && grown.is_large());
        (risen.is_some() || counted).then(|| self.limit_on(quantity))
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
        let is_reached = |risen: &&Risen| {
            let within = risen.rise.per_second * (REACHED_WITHIN + now - self.taken);
            risen.room.is_some_and(|room| room.left as f64 <= within)
        };
        let reached = self
            .rises
            .iter()
            .find(is_reached)
            .and_then(|risen| Some(risen.room?.limit));
        if process.oom_killed {
            let in_memory = |risen: &Risen| Limit::HostMemory.counts().contains(&risen.quantity);
            let grew = self.rises.iter().any(in_memory) || self.growths.iter().any(Grown::is_large);
            return grew.then(|| Some(self.limit_on(Quantity::Memory)));
        }
        let exit = process.exit?;
        let refused = process
            .refusals
            .latest(now)
            .and_then(|resource| self.limit_behind(resource));
        if exit.is_clean_stop() {
            // A program that reports the lack of memory may well exit with 0.
            return refused
                .filter(|_| exit == ExitStatus::Code(0) && process.refusals.was_last_act)
                .map(Some);
        }
        let is_large =
            |risen: &Risen| risen.is_large() && risen.rise.span >= LONG && !risen.rise.is_load;
        let is_long = |grown: &Grown| {
            grown.leaking || (grown.is_large() && grown.growth.span >= LONG && !self.is_loading())
        };
        // Operators kill too, but so do systemd-oomd, the kubelet and Slurm near a limit.
        let failed = exit != ExitStatus::Signal(libc::SIGKILL);
        let grew = failed && (self.rises.iter().any(is_large) || self.growths.iter().any(is_long));
        let limit = refused.or(reached);
        (limit.is_some() || grew).then_some(limit)
    }

    fn is_loading(&self) -> bool {
        self.rises.iter().any(|risen| risen.rise.is_load)
    }

    /// Makes a death of the end, and a leak of each count that grew up to it.
    fn convict(&mut self, limit: Option<Limit>, how: &str) -> Pattern {
        let is_loading = self.is_loading();
        let guilty = |grown: &&Grown| grown.leaking || (grown.is_large() && !is_loading);
        for grown in self.growths.iter().filter(guilty) {
            let mut resources = self.report.resources.iter_mut();
            if let Some(used) = resources
                .find(|used| used.resource == grown.resource && used.state != State::Leaking)
            {
                let (gain, span) = (
                    grown.unit.amount(grown.gain()),
                    text::duration(grown.growth.span),
                );
                used.state = State::Leaking;
                used.reason =
                    format!("The floor rose by {gain} in {span}, until the process died.");
            }
        }
        // Of a runtime's object and the one beneath it, the upper one comes later.
        let most = self
            .growths
            .iter()
            .max_by_key(|grown| (guilty(grown), grown.unit == Unit::Bytes));
        let matters = |risen: &&Risen| {
            risen.is_large() || limit.is_some_and(|limit| limit.counts().contains(&risen.quantity))
        };
        let rose = (self.rises.iter().filter(matters))
            .map(|risen| {
                (
                    risen.quantity.title(),
                    risen.quantity.is_in_bytes(),
                    risen.rise.gain,
                    risen.rise.span,
                )
            })
            .chain(most.map(|grown| {
                (
                    grown.resource.name(),
                    grown.unit == Unit::Bytes,
                    grown.gain(),
                    grown.growth.span,
                )
            }))
            .map(|(name, in_bytes, gain, span)| {
                let gain = if in_bytes {
                    text::bytes(gain)
                } else {
                    text::count(gain)
                };
                format!("{name} rose by {gain} in {}", text::duration(span))
            });
        self.report.death = Some(Death {
            limit,
            resource: most.map(|grown| grown.resource),
            reason: format!(
                "It {how} after {}.",
                rose.collect::<Vec<_>>().join(", and ")
            ),
        });
        Pattern {
            quantities: self
                .rises
                .iter()
                .map(|risen| (risen.quantity, risen.rise.per_second))
                .collect(),
            resources: (self.growths.iter().filter(guilty))
                .map(|grown| (grown.resource, grown.unit, grown.growth.per_second))
                .collect(),
            ..Pattern::default()
        }
    }
}

impl Risen {
    fn is_large(&self) -> bool {
        let many = if self.quantity.is_in_bytes() {
            MANY_BYTES
        } else {
            MANY_OBJECTS
        };
        self.rise.gain >= many.max(LARGE_SHARE * self.amount)
    }
}

impl Grown {
    fn gain(&self) -> f64 {
        self.growth.per_second * self.growth.span
    }

    fn is_large(&self) -> bool {
        let many = if self.unit == Unit::Bytes {
            MANY_BYTES
        } else {
            MANY_OBJECTS
        };
        self.leaking || self.gain() >= many.max(LEAST_SHARE * self.level)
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
    let how = match process.exit {
        _ if process.oom_killed => "was OOM-killed".to_owned(),
        Some(exit) => exit.to_string(),
        None => "ended".to_owned(),
    };
    let pattern = (evidence.cause(process, now)).map(|limit| Pattern {
        life: process.observed_at - process.started_at,
        last_seen_at: process.observed_at,
        ..evidence.convict(limit, &how)
    });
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
