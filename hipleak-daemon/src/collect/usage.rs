//! Reads what a process uses and what is left to it. This can wait for a lock of the process.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::procfs::{Host, ProcessDir};
use crate::model::Limit;
use crate::model::observation::{Headroom, Quantity, Usage};

/// `None` if the process has exited meanwhile, when it would seem to have released everything.
pub fn read(host: &Host, process: &ProcessDir, at: f64) -> Option<Usage> {
    let start = cpu_time();
    let (descriptors, mappings) = (process.descriptors().ok(), process.mapping_count().ok());
    let driver = host.driver_memory(process);
    let amounts = [
        (Quantity::Vram, driver.map(|driver| driver.vram)),
        (Quantity::Gtt, driver.map(|driver| driver.gtt)),
        (Quantity::Descriptors, descriptors),
        (Quantity::Mappings, mappings),
    ];
    let under = |limit: Option<u64>, used: Option<u64>| Some(limit?.saturating_sub(used?));
    let limits = [
        (Limit::HostMemory, Some(0), host.available_memory().ok()),
        (
            Limit::Vram,
            None,
            driver.and_then(|driver| driver.vram_headroom),
        ),
        (
            Limit::Gtt,
            None,
            driver.and_then(|driver| driver.gtt_headroom),
        ),
        (
            Limit::Descriptors,
            None,
            under(process.descriptor_limit().ok(), descriptors),
        ),
        (
            Limit::Mappings,
            None,
            under(host.max_map_count().ok(), mappings),
        ),
    ];
    let cgroups = (host.cgroup_headroom(process).into_iter()).map(|room| {
        (
            Limit::CgroupMemory,
            Some(pool(&room.cgroup)),
            Some(room.bytes),
        )
    });
    let usage = Usage {
        at,
        amounts: (amounts.into_iter())
            .filter_map(|(quantity, amount)| Some((quantity, amount?)))
            .collect(),
        headroom: (limits.into_iter().chain(cgroups))
            .filter_map(|(limit, pool, left)| {
                Some(Headroom {
                    limit,
                    pool,
                    left: left?,
                })
            })
            .collect(),
        machine: None,
        cost_seconds: cpu_time().saturating_sub(start).as_secs_f64(),
    };
    process.memory().ok().map(|_| usage)
}

/// A number stands for the name, so that no recording holds a cgroup's path.
fn pool(name: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish() >> 32
}

/// This thread's. On a busy host the time that passes is mostly a wait for a core.
fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}
