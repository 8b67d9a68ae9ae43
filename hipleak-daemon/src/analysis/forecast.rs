//! When growing processes will reach their limits. Those that share a limit use it up together.

use std::collections::{BTreeMap, HashMap};

use super::tracker::Footprint;
use super::verdict::{Growth, time_to_exhaustion};
use crate::model::observation::{Headroom, Quantity};
use crate::model::{Forecast, Limit};

/// What several processes can draw on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Pool {
    Shared(Limit, u64),
    /// Nobody else does, as far as hipleak can tell.
    Own(u32, Limit),
}

/// One growing figure of one process, and a limit that it grows towards.
struct Claim {
    pid: u32,
    limit: Limit,
    pool: Pool,
    headroom: u64,
    /// The seconds since that was read.
    age: f64,
    growth: Growth,
}

/// The forecasts of each process that has any, nearest first.
pub fn of_all<'a>(
    footprints: impl Iterator<Item = (u32, &'a Footprint)>,
    at: f64,
) -> BTreeMap<u32, Vec<Forecast>> {
    let mut claims = Vec::new();
    for (pid, footprint) in footprints {
        for &(Headroom { limit, pool, left }, read_at) in &footprint.headroom {
            let growths = counted_by(limit)
                .iter()
                .map(|&quantity| footprint.growth(quantity));
            claims.extend(
                growths
                    .filter(|growth| growth.per_second > 0.0)
                    .map(|growth| Claim {
                        pid,
                        limit,
                        pool: pool.map_or(Pool::Own(pid, limit), |pool| Pool::Shared(limit, pool)),
                        headroom: left,
                        age: (at - read_at).max(0.0),
                        growth,
                    }),
            );
        }
    }
    settle(&claims)
}

fn counted_by(limit: Limit) -> &'static [Quantity] {
    match limit {
        Limit::CgroupMemory => &[Quantity::Memory],
        // GTT is the host's memory too, though no cgroup is charged for it.
        Limit::HostMemory => &[Quantity::Memory, Quantity::Gtt],
        Limit::Vram => &[Quantity::Vram],
        Limit::Gtt => &[Quantity::Gtt],
        Limit::Descriptors => &[Quantity::Descriptors],
        Limit::Mappings => &[Quantity::Mappings],
    }
}

fn settle(claims: &[Claim]) -> BTreeMap<u32, Vec<Forecast>> {
    let mut pools: HashMap<&Pool, Vec<Growth>> = HashMap::new();
    for claim in claims {
        pools.entry(&claim.pool).or_default().push(claim.growth);
    }
    let mut nearest: Vec<_> = claims
        .iter()
        .filter_map(|claim| {
            // Neighbours count with their mean rate over this one's span. Otherwise one that loads
            // a model for some minutes would make an emergency of a slow old leak.
            let span = claim.growth.span;
            let mean_rate = |other: &Growth| other.per_second * (other.span / span).min(1.0);
            let growth = Growth {
                per_second: pools[&claim.pool].iter().map(mean_rate).sum(),
                span,
            };
            let seconds = time_to_exhaustion(claim.headroom as f64, growth)?;
            Some((
                claim.pid,
                Forecast {
                    limit: claim.limit,
                    seconds: (seconds - claim.age).max(0.0),
                    headroom: claim.headroom,
                },
            ))
        })
        .collect();
    nearest.sort_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds));

    // Of the limits on memory, only the nearest is ever reached.
    let kind = |limit| {
        if limit == Limit::CgroupMemory {
            Limit::HostMemory
        } else {
            limit
        }
    };
    let mut forecasts: BTreeMap<u32, Vec<Forecast>> = BTreeMap::new();
    for (pid, forecast) in nearest {
        let own = forecasts.entry(pid).or_default();
        if own
            .iter()
            .all(|nearer| kind(nearer.limit) != kind(forecast.limit))
        {
            own.push(forecast);
        }
    }
    forecasts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(pid: u32, pool: Pool, headroom: u64, per_second: f64) -> Claim {
        let (Pool::Shared(limit, _) | Pool::Own(_, limit)) = pool;
        Claim {
            pid,
            limit,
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
        assert!(times(&claims, 1)[0].1 > 9.0 * 3600.0);
        assert!(times(&claims, 2)[0].1 < 1000.0);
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
