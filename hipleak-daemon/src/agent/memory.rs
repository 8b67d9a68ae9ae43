//! The histories that one run of hipleak leaves for the next, so that a restart resets no verdict.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::meter::Past;
use super::tracked::Tracked;
use crate::catalog::Resource;
use crate::collect::procfs::{Host, ProcessDir};

/// The histories of the worst processes, up to this many resources in all, are kept.
const MOST_RESOURCES: usize = 1024;

/// The histories of the live processes.
#[derive(Default, Serialize, Deserialize)]
pub struct Memories {
    /// Pids and start times begin again with each boot.
    boot_id: String,
    processes: BTreeMap<u32, Memory>,
}

#[derive(Serialize, Deserialize)]
pub struct Memory {
    start_ticks: u64,
    pub comm: String,
    pub resources: BTreeMap<Resource, Past>,
}

impl Memories {
    pub(super) fn of<'a>(host: &Host, worst_first: impl IntoIterator<Item = &'a Tracked>) -> Self {
        let mut resources = 0;
        let kept = worst_first
            .into_iter()
            .filter(|process| !process.meters.is_empty())
            .take_while(|process| {
                resources += process.meters.len();
                resources <= MOST_RESOURCES
            });
        let memory = |process: &Tracked| Memory {
            start_ticks: process.start_ticks,
            comm: process.comm.clone(),
            resources: process
                .meters
                .iter()
                .map(|(&resource, meter)| (resource, meter.past.clone()))
                .collect(),
        };
        Self {
            boot_id: host.boot_id().unwrap_or_default(),
            processes: kept.map(|process| (process.pid, memory(process))).collect(),
        }
    }

    /// Forgets the processes that have ended.
    pub(super) fn of_the_living(mut self, host: &Host) -> Self {
        let same_boot = host.boot_id().is_ok_and(|id| id == self.boot_id);
        self.processes.retain(|&pid, memory| {
            same_boot
                && host
                    .process(pid)
                    .is_ok_and(|process| memory.is_of(&process))
        });
        self
    }

    /// Whether there is a history of this pid.
    pub(super) fn include(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    pub(super) fn take(&mut self, process: &ProcessDir) -> Option<Memory> {
        self.processes
            .remove(&process.pid())
            .filter(|memory| memory.is_of(process))
    }
}

impl Memory {
    fn is_of(&self, process: &ProcessDir) -> bool {
        self.start_ticks == process.stat().start_ticks
    }
}
