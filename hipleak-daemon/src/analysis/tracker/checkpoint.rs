//! What one run of hipleak leaves for the next, so that a restart resets no verdict.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::meter::{Meter, Past};
use super::process::Tracked;
use crate::catalog::Resource;
use crate::model::observation::ProcessId;

/// The histories of the worst processes, up to this many resources in all, are kept.
const MOST_RESOURCES: usize = 1024;

/// The histories of the live processes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Pids and start times begin again with each boot.
    pub(crate) boot_id: String,
    processes: BTreeMap<u32, Saved>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Saved {
    start_ticks: u64,
    comm: String,
    resources: BTreeMap<Resource, Past>,
}

impl Checkpoint {
    pub(super) fn of(worst_first: Vec<&Tracked>) -> Self {
        let mut resources = 0;
        let kept = worst_first
            .into_iter()
            .filter(|process| !process.meters.is_empty())
            .take_while(|process| {
                resources += process.meters.len();
                resources <= MOST_RESOURCES
            });
        Self {
            processes: kept
                .map(|process| (process.id.pid, Saved::of(process)))
                .collect(),
            ..Self::default()
        }
    }

    /// Forgets the processes that have ended.
    pub(crate) fn retain(&mut self, lives: impl Fn(ProcessId) -> bool) {
        self.processes
            .retain(|&pid, &mut Saved { start_ticks, .. }| lives(ProcessId { pid, start_ticks }));
    }

    pub(crate) fn contains(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    pub(super) fn take(&mut self, id: ProcessId) -> Option<Saved> {
        (self.processes.remove(&id.pid)).filter(|saved| saved.start_ticks == id.start_ticks)
    }
}

impl Saved {
    fn of(process: &Tracked) -> Self {
        Self {
            start_ticks: process.id.start_ticks,
            comm: process.comm.clone(),
            resources: (process.meters.iter())
                .map(|(&resource, meter)| (resource, meter.past.clone()))
                .collect(),
        }
    }

    pub fn restore(self, process: &mut Tracked) {
        process.comm = self.comm;
        process.meters = (self.resources.into_iter())
            .map(|(resource, past)| (resource, Meter::resume(resource, past)))
            .collect();
    }
}
