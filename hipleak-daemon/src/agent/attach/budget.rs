//! Keeps what the probes cost one process within a share of a core, in every minute.
//!
//! Only taking a probe off saves time. So a process that nears its budget goes without the probes
//! of its busiest resources until the minute has room again.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::catalog::Resource;

const MINUTE: Duration = Duration::from_mins(1);
/// A pause begins at this part of the budget. The cost is an estimate, so it leaves a margin.
const PAUSE_AT: f64 = 0.7;
/// The part that the resources which are not paused may take on top.
const QUIET: f64 = 0.1;
/// A pause ends at this part, and no sooner than this.
const RESUME_AT: f64 = 0.35;
const SHORTEST_PAUSE: Duration = Duration::from_secs(10);
/// After a pause a resource stays throttled for a minute, or for this long if it has calmed down.
const PROBATION: Duration = Duration::from_secs(10);

/// The share of a core that probes may cost one process.
#[derive(Clone, Copy)]
pub struct Budget(pub f64);

impl Budget {
    /// The time between checks, in which one thread can spend an eighth of the budget at most.
    pub fn interval(self) -> Duration {
        Duration::from_secs_f64((self.per_minute() / 8.0).clamp(0.05, 1.0))
    }

    fn per_minute(self) -> f64 {
        self.0 * MINUTE.as_secs_f64()
    }
}

/// What the probes have cost one process, by family of resources.
#[derive(Default)]
pub struct Account(BTreeMap<Resource, Family>);

#[derive(Default)]
struct Family {
    /// In seconds, as are the charges.
    total: f64,
    last_minute: VecDeque<(Instant, f64)>,
    paused_at: Option<Instant>,
    /// When its probation began, and the total then.
    resumed: Option<(Instant, f64)>,
}

impl Account {
    /// Takes each family's cost so far, and begins and ends pauses. Returns the families that have
    /// newly become throttled.
    pub fn charge(
        &mut self,
        budget: Budget,
        now: Instant,
        totals: impl IntoIterator<Item = (Resource, f64)>,
    ) -> Vec<Resource> {
        let mut demands = Vec::new();
        for (resource, total) in totals {
            let family = self.0.entry(resource).or_default();
            let charge = (total - std::mem::replace(&mut family.total, total)).max(0.0);
            family.last_minute.retain(|&(at, _)| now - at < MINUTE);
            family
                .last_minute
                .extend((charge > 0.0).then_some((now, charge)));
            family.resumed.take_if(|&mut (at, before)| {
                let is_calm = total - before < RESUME_AT * budget.0 * (now - at).as_secs_f64();
                now - at >= if is_calm { PROBATION } else { MINUTE }
            });
            let spent: f64 = family.last_minute.iter().map(|(_, cost)| cost).sum();
            // As much again may be spent until the next check, and while the probes come off.
            demands.push((resource, spent + 2.0 * charge));
        }
        demands.sort_by(|a, b| a.1.total_cmp(&b.1));
        let part = |seconds| seconds / budget.per_minute();
        let demand = part(demands.iter().map(|(_, demand)| demand).sum());

        let (mut quiet, mut throttled) = (0.0, Vec::new());
        for (resource, seconds) in demands {
            let was_throttled = self.is_throttled(resource);
            let family = self.0.entry(resource).or_default();
            quiet += part(seconds);
            match family.paused_at {
                None if demand > PAUSE_AT && quiet > QUIET => {
                    family.paused_at = Some(now);
                    throttled.extend((!was_throttled).then_some(resource));
                }
                Some(at) if demand < RESUME_AT && now - at >= SHORTEST_PAUSE => {
                    (family.paused_at, family.resumed) = (None, Some((now, family.total)));
                }
                _ => {}
            }
        }
        throttled
    }

    /// Whether the process must go without a family's probes.
    pub fn is_paused(&self, family: Resource) -> bool {
        (self.0.get(&family)).is_some_and(|family| family.paused_at.is_some())
    }

    /// Whether it does so, or did of late.
    pub fn is_throttled(&self, family: Resource) -> bool {
        (self.0.get(&family)).is_some_and(|it| it.paused_at.is_some() || it.resumed.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUSY: Resource = Resource::HipEvent;
    const OTHER: Resource = Resource::HipStream;

    /// Plays ten minutes of `load`, in cores, with probes that come off one check late. Returns the
    /// highest cost of a minute as a part of the budget, and the last second of each family's pauses.
    fn play(budget: Budget, mut load: impl FnMut(f64) -> [f64; 2]) -> (f64, [Option<f64>; 2]) {
        let (start, step) = (Instant::now(), budget.interval());
        let (mut account, mut costs) = (Account::default(), Vec::new());
        let (mut totals, mut off, mut paused_until) = ([0.0; 2], [false; 2], [None; 2]);
        for at in (0..).map(|n| step * n).take_while(|&at| at < MINUTE * 10) {
            let load = load(at.as_secs_f64());
            for (n, family) in [BUSY, OTHER].into_iter().enumerate() {
                totals[n] += f64::from(!off[n]) * load[n] * step.as_secs_f64();
                off[n] = account.is_paused(family);
                paused_until[n] = off[n].then_some(at.as_secs_f64()).or(paused_until[n]);
            }
            account.charge(budget, start + at, [BUSY, OTHER].into_iter().zip(totals));
            costs.push((at, totals[0] + totals[1]));
        }
        let minute_from = |&(from, before): &(Duration, f64)| {
            costs[costs.partition_point(|(at, _)| *at <= from + MINUTE) - 1].1 - before
        };
        let highest = costs.iter().map(minute_from).fold(0.0, f64::max);
        (highest / budget.per_minute(), paused_until)
    }

    #[test]
    fn every_minute_is_within_the_budget_whatever_one_thread_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..40 {
            let (mut load, mut until) = ([0.0; 2], 0.0);
            let (highest, _) = play(Budget([0.02, 0.1, 0.5][round % 3]), |at| {
                if at >= until {
                    let (all, split) = (random.f64().powi(3), random.f64().powi(4));
                    (load, until) = ([all * (1.0 - split), all * split], at + random.f64() * 40.0);
                }
                load
            });
            assert!(highest <= 1.0, "round {round}: {highest}");
        }
    }

    #[test]
    fn only_the_busy_resource_is_paused_and_only_for_a_minute_after_its_load() {
        let load = |at| [if at < 100.0 { 0.3 } else { 0.0 }, 0.001];
        let (_, [busy, other]) = play(Budget(0.02), load);
        assert!(busy.is_some_and(|until| until < 160.0), "{busy:?}");
        assert_eq!(other, None);
    }

    #[test]
    fn a_burst_that_fits_the_minute_is_counted_whole() {
        let load = |at: f64| [if at % 90.0 < 3.0 { 0.2 } else { 0.0 }, 0.0];
        assert_eq!(play(Budget(0.02), load).1, [None, None]);
    }
}
