//! When growing processes will reach their limits. Those that share a limit use it up together.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use super::footprint::{Figure, Footprint};
use crate::analysis::verdict::{Growth, time_to_exhaustion};
use crate::collect::procfs::Host;
use crate::model::{Forecast, Limit};

/// What several processes can draw on.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Pool {
    Host,
    Cgroup(PathBuf),
    /// Nobody else does, as far as hipleak can tell.
    Own(u32, Limit),
}

/// One growing figure of one process, and a limit that it grows towards.
struct Claim {
    pid: u32,
    limit: Limit,
    pool: Pool,
    headroom: u64,
    growth: Growth,
}

/// The forecasts of each process that has any, nearest first.
pub fn of_all<'a>(
    host: &Host,
    footprints: impl Iterator<Item = (u32, &'a Footprint)>,
) -> BTreeMap<u32, Vec<Forecast>> {
    let claims: Vec<_> = footprints
        .flat_map(|(pid, footprint)| claims(host, pid, footprint))
        .collect();
    settle(&claims)
}

fn claims(host: &Host, pid: u32, footprint: &Footprint) -> Vec<Claim> {
    let mut claims = Vec::new();
    let mut claim =
        |figure: &Figure, limit, pool: Option<Pool>, headroom: &dyn Fn() -> Option<u64>| {
            if let Some(growth) = figure.growth()
                && let Some(headroom) = headroom()
            {
                claims.push(Claim {
                    pid,
                    limit,
                    pool: pool.unwrap_or(Pool::Own(pid, limit)),
                    headroom,
                    growth,
                });
            }
        };
    let Footprint {
        memory,
        vram,
        gtt,
        descriptors,
        mappings,
        driver,
        ..
    } = footprint;
    if memory.growth().is_some()
        && let Ok(process) = host.process(pid)
    {
        for room in host.cgroup_headroom(&process) {
            claim(
                memory,
                Limit::CgroupMemory,
                Some(Pool::Cgroup(room.cgroup)),
                &|| Some(room.bytes),
            );
        }
    }
    // GTT is the host's memory too, though no cgroup is charged for it.
    for figure in [memory, gtt] {
        claim(figure, Limit::HostMemory, Some(Pool::Host), &|| {
            host.available_memory().ok()
        });
    }
    claim(vram, Limit::Vram, None, &|| driver.as_ref()?.vram_headroom);
    claim(gtt, Limit::Gtt, None, &|| driver.as_ref()?.gtt_headroom);
    claim(descriptors, Limit::Descriptors, None, &|| {
        Some(
            footprint
                .descriptor_limit?
                .saturating_sub(descriptors.value?),
        )
    });
    claim(mappings, Limit::Mappings, None, &|| {
        Some(host.max_map_count().ok()?.saturating_sub(mappings.value?))
    });
    claims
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
                    seconds,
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
        let limit = match pool {
            Pool::Host => Limit::HostMemory,
            Pool::Cgroup(_) => Limit::CgroupMemory,
            Pool::Own(_, limit) => limit,
        };
        Claim {
            pid,
            limit,
            pool,
            headroom,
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
        let claims = [(1, "job"), (2, "job"), (3, "other")]
            .map(|(pid, cgroup)| claim(pid, Pool::Cgroup(cgroup.into()), 1000, 5.0));
        assert_eq!(times(&claims, 1), [(Limit::CgroupMemory, 100.0)]);
        assert_eq!(times(&claims, 3), [(Limit::CgroupMemory, 200.0)]);
    }

    #[test]
    fn a_neighbours_warm_up_makes_no_emergency_of_an_old_drip() {
        let mut claims =
            [(1, 1e3), (2, 5e7)].map(|(pid, rate)| claim(pid, Pool::Host, 50_000_000_000, rate));
        claims[0].growth.span = 6.0 * 3600.0;
        assert!(times(&claims, 1)[0].1 > 9.0 * 3600.0);
        assert!(times(&claims, 2)[0].1 < 1000.0);
    }

    #[test]
    fn only_the_nearest_limit_on_memory_is_named_and_none_out_of_sight() {
        let claims = [
            claim(1, Pool::Host, 5000, 10.0),
            claim(1, Pool::Cgroup("slice".into()), 3000, 10.0),
            claim(1, Pool::Cgroup("slice/unit".into()), 4000, 10.0),
            claim(1, Pool::Own(1, Limit::Descriptors), 50, 1.0),
            claim(1, Pool::Own(1, Limit::Mappings), 1 << 30, 1.0),
        ];
        assert_eq!(
            times(&claims, 1),
            [(Limit::Descriptors, 50.0), (Limit::CgroupMemory, 300.0)]
        );
    }
}
