//! When growing processes will reach their limits. Those that share a limit use it up together,
//! and the forecast goes to those that cause the growth.

use std::collections::{BTreeMap, HashMap};

use super::tracker::Footprint;
use super::verdict::{Growth, time_to_exhaustion};
use crate::model::observation::{Headroom, Quantity};
use crate::model::{Forecast, Limit};

/// A process is a cause if it takes this much of what the one that takes most does.
const CAUSE: f64 = 0.25;

/// What several processes can draw on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Pool {
    Shared(Limit, u64),
    /// Nobody else does, as far as hipleak can tell.
    Own(u32, Limit),
}

/// One growing amount of one process, and a limit that it grows towards.
struct Claim {
    pid: u32,
    quantity: Quantity,
    pool: Pool,
    headroom: u64,
    /// The seconds since that was read.
    age: f64,
    growth: Growth,
}

/// A claim, and the seconds until a narrower limit stops its growth.
type Member<'a> = (&'a Claim, f64);

/// The forecasts of each process that has any, nearest first.
pub fn of_all<'a>(
    footprints: impl Iterator<Item = (u32, &'a Footprint)>,
    at: f64,
) -> BTreeMap<u32, Vec<Forecast>> {
    let mut claims = Vec::new();
    for (pid, footprint) in footprints {
        for &(Headroom { limit, pool, left }, read_at) in &footprint.headroom {
            let claim = |&quantity: &Quantity| Claim {
                pid,
                quantity,
                pool: pool.map_or(Pool::Own(pid, limit), |pool| Pool::Shared(limit, pool)),
                headroom: left,
                age: (at - read_at).max(0.0),
                growth: footprint.growth(quantity),
            };
            claims.extend(
                limit
                    .counts()
                    .iter()
                    .map(claim)
                    .filter(|claim| claim.growth.per_second > 0.0),
            );
        }
    }
    settle(&claims)
}

/// `claims` come by process.
fn settle(claims: &[Claim]) -> BTreeMap<u32, Vec<Forecast>> {
    let mut rates: HashMap<Pool, f64> = HashMap::new();
    for claim in claims {
        *rates.entry(claim.pool).or_default() += claim.growth.per_second;
    }
    let by_process = || claims.chunk_by(|a, b| a.pid == b.pid);
    let mut pools: HashMap<Pool, Vec<Member>> = HashMap::new();
    for own in by_process() {
        for claim in own {
            let stops_after = (own.iter())
                .filter(|other| other.quantity == claim.quantity && other.headroom < claim.headroom)
                .map(|narrower| narrower.headroom as f64 / rates[&narrower.pool])
                .fold(f64::INFINITY, f64::min);
            pools
                .entry(claim.pool)
                .or_default()
                .push((claim, stops_after));
        }
    }
    for members in pools.values_mut() {
        members.sort_by(|a, b| a.1.total_cmp(&b.1));
    }

    let of_process = |own: &[Claim]| {
        let mut forecasts: Vec<_> = own
            .iter()
            .filter_map(|claim| forecast(claim, &pools[&claim.pool]))
            .collect();
        forecasts.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        // Of the limits on memory, only the nearest is ever reached.
        let mut seen = Vec::new();
        forecasts.retain(|next| {
            let counted = next.limit.counts()[0];
            let is_first = !seen.contains(&counted);
            seen.push(counted);
            is_first
        });
        (own[0].pid, forecasts)
    };
    by_process().map(of_process).collect()
}

/// `members` come in the order in which they stop.
fn forecast(claim: &Claim, members: &[Member]) -> Option<Forecast> {
    // Neighbours count with their mean rate over this one's span. Otherwise one that loads a model
    // for some minutes would make an emergency of a slow old leak.
    let Growth {
        per_second: own_rate,
        span,
    } = claim.growth;
    let neighbours = || {
        (members
            .iter()
            .filter(|(other, _)| !std::ptr::eq(*other, claim)))
        .map(|(Claim { growth, .. }, stop)| {
            (growth.per_second * (growth.span / span).min(1.0), *stop)
        })
    };
    let mut left = claim.headroom as f64;
    let mut rate = own_rate + neighbours().map(|(rate, _)| rate).sum::<f64>();
    for (stopping, after) in neighbours() {
        if rate * after >= left {
            break;
        }
        (left, rate) = (left - stopping * after, (rate - stopping).max(own_rate));
    }
    let seconds = time_to_exhaustion(
        left,
        Growth {
            per_second: rate,
            span,
        },
    )?;
    let horizon = seconds.max(1.0);
    let is_cause =
        neighbours().all(|(rate, after)| own_rate * horizon >= CAUSE * rate * after.min(horizon));
    let (Pool::Shared(limit, _) | Pool::Own(_, limit)) = claim.pool;
    is_cause.then_some(Forecast {
        limit,
        seconds: (seconds - claim.age).max(0.0),
        headroom: claim.headroom,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(pid: u32, pool: Pool, headroom: u64, per_second: f64) -> Claim {
        let (Pool::Shared(limit, _) | Pool::Own(_, limit)) = pool;
        Claim {
            pid,
            quantity: limit.counts()[0],
            pool,
            headroom,
            age: 0.0,
            growth: Growth {
                per_second,
                span: 600.0,
            },
        }
    }

    fn times(claims: &[Claim], pid: u32) -> Vec<(Limit, f64)> {
        settle(claims)
            .remove(&pid)
            .unwrap_or_default()
            .iter()
            .map(|forecast| (forecast.limit, forecast.seconds))
            .collect()
    }

    #[test]
    fn processes_in_one_cgroup_use_it_up_together() {
        let claims = [(1, 7), (2, 7), (3, 8)]
            .map(|(pid, cgroup)| claim(pid, Pool::Shared(Limit::CgroupMemory, cgroup), 1000, 5.0));
        assert_eq!(times(&claims, 1), [(Limit::CgroupMemory, 100.0)]);
        assert_eq!(times(&claims, 3), [(Limit::CgroupMemory, 200.0)]);
    }

    #[test]
    fn a_neighbours_warm_up_makes_no_emergency_of_an_old_drip() {
        let mut claims = [(1, 1e3), (2, 5e7)].map(|(pid, rate)| {
            claim(
                pid,
                Pool::Shared(Limit::HostMemory, 0),
                50_000_000_000,
                rate,
            )
        });
        claims[0].growth.span = 6.0 * 3600.0;
        assert_eq!(times(&claims, 1), []);
        assert!(times(&claims, 2)[0].1 < 1000.0);
    }

    #[test]
    fn a_neighbour_counts_only_as_far_as_its_own_limit_lets_it_grow() {
        let host = Pool::Shared(Limit::HostMemory, 0);
        let claims = [
            claim(1, host, 10_000, 1.0),
            claim(2, host, 10_000, 100.0),
            claim(2, Pool::Shared(Limit::CgroupMemory, 7), 1000, 100.0),
        ];
        assert_eq!(times(&claims, 1), [(Limit::HostMemory, 9000.0)]);
        assert_eq!(times(&claims, 2), [(Limit::CgroupMemory, 10.0)]);
    }

    #[test]
    fn only_the_nearest_limit_on_memory_is_named_and_none_out_of_sight() {
        let claims = [
            claim(1, Pool::Shared(Limit::HostMemory, 0), 5000, 10.0),
            claim(1, Pool::Shared(Limit::CgroupMemory, 1), 3000, 10.0),
            claim(1, Pool::Shared(Limit::CgroupMemory, 2), 4000, 10.0),
            claim(1, Pool::Own(1, Limit::Descriptors), 50, 1.0),
            claim(1, Pool::Own(1, Limit::Mappings), 1 << 30, 1.0),
        ];
        assert_eq!(
            times(&claims, 1),
            [(Limit::Descriptors, 50.0), (Limit::CgroupMemory, 300.0)]
        );
    }
}
