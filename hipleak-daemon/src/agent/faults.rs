//! Counts the GPU faults in the kernel log, and puts them down to processes.

use std::collections::BTreeMap;
use std::path::Path;

use super::tracked::Tracked;
use crate::collect::procfs::KernelLog;
use crate::model::Fault;

pub struct Faults {
    log: Option<KernelLog>,
    pub totals: BTreeMap<Fault, u64>,
}

impl Faults {
    pub fn open(path: &Path) -> Self {
        let log = KernelLog::open(path)
            .inspect_err(|error| log::warn!("cannot read {} ({error}), so GPU faults go unseen; grant CAP_SYSLOG, or set --path.kmsg", path.display()));
        Self {
            log: log.ok(),
            totals: Fault::ALL.map(|fault| (fault, 0)).into(),
        }
    }

    pub fn are_visible(&self) -> bool {
        self.log.is_some()
    }

    pub fn poll(&mut self, processes: &mut BTreeMap<u32, Tracked>) {
        for event in self.log.iter_mut().flat_map(KernelLog::poll) {
            *self.totals.entry(event.fault).or_default() += event.count;
            // The log has the ids of the root namespace, and so do the kernel's records.
            let is_named = |process: &&mut Tracked| {
                event.pid
                    == Some(
                        process
                            .record
                            .as_ref()
                            .map_or(process.pid, |record| record.key),
                    )
            };
            if let Some(process) = processes.values_mut().find(is_named) {
                *process.faults.entry(event.fault).or_default() += event.count;
            }
        }
    }
}
