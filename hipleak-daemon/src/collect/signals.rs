//! Finds the signals that the kernel's counter lacks, by a scan of the process's pool.

use std::time::Duration;

use super::bpf::Tables;
use super::procfs::{Budget, Host, ScanError};
use crate::catalog::Resource;
use crate::model::observation::Scan;

pub const BUDGET: Budget = Budget {
    bytes: 16 << 30,
    time: Duration::from_secs(30),
};
/// How often a scan is repeated at once because the count moved under it.
pub const REPEATS: u32 = 2;

pub fn scan(host: &Host, tables: &Tables, pid: u32) -> Result<Scan, ScanError> {
    let counter = || {
        let record = tables
            .records()
            .into_iter()
            .find(|record| record.pid == pid)?;
        let counter = record.counters.get(&Resource::HsaSignal).copied();
        Some((record.serial, counter.unwrap_or_default()))
    };
    let mut repeats = 0..REPEATS;
    loop {
        let (serial, before) = counter().unwrap_or_default();
        let live = host.process(pid)?.scan_signal_pool(BUDGET)?.live;
        let (_, after) = counter().unwrap_or_default();
        if before.balance.abs_diff(after.balance) <= 16 + live / 200 || repeats.next().is_none() {
            return Ok(Scan {
                live,
                missed: live as f64 - before.balance.midpoint(after.balance) as f64,
                serial,
                epoch: before.epoch,
            });
        }
    }
}
