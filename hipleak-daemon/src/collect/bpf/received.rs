//! Counts what some processes receive from sockets, so that a download is not taken for a leak.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use aya::programs::raw_trace_point::RawTracePointLink;

use super::Attacher;

pub struct ReceiveCounter {
    attacher: Arc<Attacher>,
    table: HashMap<MapData, u32, u64>,
    /// The last reading of each process that is counted.
    readings: BTreeMap<u32, u64>,
    /// The tracepoint fires for every process on the host, so it is on only while one is counted.
    link: Option<RawTracePointLink>,
    is_unsupported: bool,
}

impl ReceiveCounter {
    pub fn new(attacher: Arc<Attacher>) -> Result<Self> {
        let table = attacher.with_object(|ebpf| super::tables::take(ebpf, "RECEIVED"))?;
        Ok(Self {
            attacher,
            table,
            readings: BTreeMap::new(),
            link: None,
            is_unsupported: false,
        })
    }

    /// Starts or goes on counting for a process. Returns the bytes since the last call.
    pub fn count(&mut self, pid: u32) -> u64 {
        if self.link.is_none() && !self.is_unsupported {
            let link = self
                .attacher
                .attach_tracepoint("socket_received", "sock_recv_length");
            if let Err(error) = &link {
                log::warn!(
                    "a model that is downloaded may be taken for a leak, because what processes receive cannot be counted; that needs Linux 6.3: {error:#}"
                );
            }
            (self.is_unsupported, self.link) = (link.is_err(), link.ok());
        }
        let Ok(total) = self.table.get(&pid, 0) else {
            // If the table is full, the next call tries again.
            if self.table.insert(pid, 0, 0).is_ok() {
                self.readings.insert(pid, 0);
            }
            return 0;
        };
        total.saturating_sub(self.readings.insert(pid, total).unwrap_or(0))
    }

    /// Stops counting for the others.
    pub fn retain(&mut self, is_wanted: impl Fn(u32) -> bool) {
        let table = &mut self.table;
        self.readings
            .retain(|&pid, _| is_wanted(pid) || table.remove(&pid).is_err());
        self.link.take_if(|_| self.readings.is_empty());
    }
}
