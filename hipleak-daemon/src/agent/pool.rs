//! Asks for a scan of a process's signal pool when its counter lacks signals.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::worker::Worker;
use crate::catalog::Resource;
use crate::collect::bpf::Tables;
use crate::collect::procfs::{Budget, Host, ScanError};

const BUDGET: Budget = Budget {
    bytes: 16 << 30,
    time: Duration::from_secs(30),
};
/// How often a scan is repeated at once because the count moved under it.
const REPEATS: usize = 2;
const MOST_ATTEMPTS: u32 = 4;
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(30);
/// The runtime makes fewer signals than this for itself, which the probes rightly miss.
pub const RUNTIMES_OWN: f64 = 128.0;

/// What a scan found.
pub struct Finding {
    /// The live signals that the kernel's counter lacks.
    pub missed: f64,
    /// The counter's epoch then.
    pub epoch: u32,
}

/// Scans the process with a pid, for the tracked process with an id.
pub type Scanner = Worker<(u32, u64), (u32, u64, Result<Finding, ScanError>)>;

pub fn start(host: Host, tables: Arc<Tables>) -> Result<Scanner> {
    Worker::start("pool-scan", 64, move |(pid, id)| {
        (pid, id, scan(&host, &tables, pid))
    })
}

fn scan(host: &Host, tables: &Tables, pid: u32) -> Result<Finding, ScanError> {
    let counter = || {
        let record = tables
            .records()
            .into_iter()
            .find(|record| record.pid == pid);
        record
            .and_then(|record| record.counters.get(&Resource::HsaSignal).copied())
            .unwrap_or_default()
    };
    let mut repeats = 0..REPEATS;
    loop {
        let before = counter();
        let live = host.process(pid)?.scan_signal_pool(BUDGET)?.live;
        let after = counter();
        if before.balance.abs_diff(after.balance) <= 16 + live / 200 || repeats.next().is_none() {
            return Ok(Finding {
                missed: live as f64 - before.balance.midpoint(after.balance) as f64,
                epoch: before.epoch,
            });
        }
    }
}

/// The scans of one process.
#[derive(Default)]
pub struct Attempts {
    made: u32,
    not_before: Option<Instant>,
    under_way: bool,
    /// Why the last one cannot be trusted.
    pub failure: Option<String>,
}

impl Attempts {
    /// Starts one through `ask`, unless there have been too many of late.
    pub fn make(&mut self, ask: impl FnOnce() -> bool) {
        let may = !self.under_way
            && self.made < MOST_ATTEMPTS
            && self.not_before.is_none_or(|at| Instant::now() >= at);
        if may && ask() {
            (self.made, self.under_way) = (self.made + 1, true);
        }
    }

    pub fn are_untried(&self) -> bool {
        self.made == 0
    }

    pub fn settle(&mut self, outcome: Result<Finding, ScanError>) -> Option<Finding> {
        (self.under_way, self.not_before) = (false, Some(Instant::now() + BETWEEN_ATTEMPTS));
        self.failure = outcome.as_ref().err().map(ToString::to_string);
        if outcome.is_ok() {
            self.made = MOST_ATTEMPTS;
        }
        outcome.ok()
    }

    /// Allows new ones, since the counter has missed more.
    pub fn renew(&mut self) {
        self.made = 1;
    }
}
