//! How far a process can grow before a memory cgroup has it killed or stalled.

use std::path::{Path, PathBuf};

use super::cgroup::membership_for;
use super::{Host, ProcessDir, read};

/// cgroup v1 spells "no limit" as a number just under 2^63.
const UNLIMITED: u64 = 1 << 62;

/// What is left of one cgroup's memory limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupHeadroom {
    /// The cgroup's folder. Processes with the same one share the headroom.
    pub cgroup: PathBuf,
    /// How far anonymous memory can grow, once caches are reclaimed and swap is used up.
    pub bytes: u64,
}

impl Host {
    /// The headroom of each cgroup that limits a process's memory, innermost first.
    ///
    /// This reads a file for each ancestor, so ask only about processes that grow.
    pub fn cgroup_headroom(&self, process: &ProcessDir) -> Vec<CgroupHeadroom> {
        let text = process.read("cgroup").unwrap_or_default();
        let Some(membership) = membership_for(&text, "memory") else {
            return Vec::new();
        };
        let v1 = membership.has("memory");
        let mount = self.memory_mount(v1);
        let Some(own) = mount.folder_of(read::path(membership.path)) else {
            return Vec::new();
        };
        let chain = (own.ancestors()).take_while(|folder| folder.starts_with(&mount.point));
        let mut swap = None;
        let mut swap = || *swap.get_or_insert_with(|| self.swap_room(v1, &own, chain.clone()));
        let room = if v1 { room_v1 } else { room_v2 };
        (chain.clone())
            .filter_map(|folder| {
                let Room { ram, with_swap } = room(folder)?;
                Some(CgroupHeadroom {
                    cgroup: folder.to_owned(),
                    bytes: ram.saturating_add(swap()).min(with_swap),
                })
            })
            .collect()
    }

    /// How much more of a process can go to swap when one of its cgroups is full.
    fn swap_room<'a>(&self, v1: bool, own: &Path, chain: impl Iterator<Item = &'a Path>) -> u64 {
        let free = self.free_memory().map_or(0, |free| free.swap);
        let swappiness = if v1 {
            own.join("memory.swappiness")
        } else {
            self.0.procfs.join("sys/vm/swappiness")
        };
        // At zero, a full cgroup never swaps; only a full host does.
        if free == 0 || read::number(swappiness).is_ok_and(|value| value == 0) {
            return 0;
        }
        chain
            .filter_map(|folder| {
                let swap = limit(folder, &["memory.swap.max", "memory.swap.high"])?;
                left(swap, folder, "memory.swap.current")
            })
            .fold(free, u64::min)
    }
}

struct Room {
    ram: u64,
    /// cgroup v1 can also limit RAM and swap together.
    with_swap: u64,
}

fn room_v1(folder: &Path) -> Option<Room> {
    let ram = limit(folder, &["memory.limit_in_bytes"])?;
    let cache = stat_sum(folder, &["total_active_file", "total_inactive_file"])?;
    let with_swap = limit(folder, &["memory.memsw.limit_in_bytes"])
        .and_then(|both| left(both + cache, folder, "memory.memsw.usage_in_bytes"));
    Some(Room {
        ram: left(ram + cache, folder, "memory.usage_in_bytes")?,
        with_swap: with_swap.unwrap_or(u64::MAX),
    })
}

fn room_v2(folder: &Path) -> Option<Room> {
    // Past `memory.high` nothing is killed, but a process that keeps growing all but stops.
    let ram = limit(folder, &["memory.max", "memory.high"])?;
    // Not `file`: that includes tmpfs and locked pages, which cannot be dropped.
    let cache = stat_sum(
        folder,
        &["active_file", "inactive_file", "slab_reclaimable"],
    )?;
    Some(Room {
        ram: left(ram + cache, folder, "memory.current")?,
        with_swap: u64::MAX,
    })
}

/// The lowest of these limits; none where none is set.
fn limit(folder: &Path, names: &[&str]) -> Option<u64> {
    (names.iter())
        .filter_map(|name| read::number(folder.join(name)).ok())
        .filter(|&limit| limit < UNLIMITED)
        .min()
}

fn left(limit: u64, folder: &Path, usage: &str) -> Option<u64> {
    Some(limit.saturating_sub(read::number(folder.join(usage)).ok()?))
}

fn stat_sum(folder: &Path, keys: &[&str]) -> Option<u64> {
    let stat = read::file(folder.join("memory.stat")).ok()?;
    let sizes = keys.iter().filter_map(|key| read::size(&stat, key));
    Some(sizes.fold(0, u64::saturating_add).min(UNLIMITED))
}
