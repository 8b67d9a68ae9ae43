//! Keeps what the probes cost each process within a share of one core, averaged over a minute.
//!
//! Only detaching saves time. So past the budget, a process's busiest resource is counted in
//! windows, for everyone who maps the same file.

mod throttle;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use throttle::Windows;

use self::throttle::Throttle;
use super::Coverage;
use crate::catalog::Resource;
use crate::collect::bpf::{Record, Tables};
use crate::collect::discovery::Content;

const MINUTE: Duration = Duration::from_mins(1);
/// Throttling begins when the next check would find this much of a minute's budget spent.
const BRINK: f64 = 0.9;
/// The part of the budget that windows get, and the part that is left for everything else.
const WINDOWS: f64 = 0.8;
const REST: f64 = BRINK - WINDOWS;

/// A family of resources in a library file.
pub type Target = (Content, Resource);

pub struct Budget {
    /// The share of a core.
    share: f64,
    tables: Arc<Tables>,
    /// By serial.
    accounts: HashMap<u32, Account>,
    throttles: BTreeMap<Target, Throttle>,
    checked_at: Instant,
}

/// What the probes have cost one process, in seconds.
#[derive(Default)]
struct Account {
    by_family: BTreeMap<Resource, f64>,
    last_minute: VecDeque<(Instant, f64)>,
}

impl Account {
    /// Returns what each family has cost since the last time.
    fn charge(&mut self, record: &Record, now: Instant) -> BTreeMap<Resource, f64> {
        let charge = |family: Resource| {
            let total = record.cost_of(family);
            (
                family,
                total - self.by_family.insert(family, total).unwrap_or(0.0),
            )
        };
        let families: BTreeSet<_> = record
            .counters
            .keys()
            .map(|resource| resource.family())
            .collect();
        let recent: BTreeMap<_, _> = families.into_iter().map(charge).collect();
        self.last_minute.retain(|&(at, _)| now - at < MINUTE);
        self.last_minute
            .extend(Some((now, recent.values().sum())).filter(|&(_, cost)| cost > 0.0));
        recent
    }

    fn spent(&self) -> f64 {
        self.last_minute.iter().map(|(_, cost)| cost).sum()
    }
}

impl Budget {
    pub fn new(share: f64, tables: Arc<Tables>) -> Self {
        Self {
            share,
            tables,
            accounts: HashMap::new(),
            throttles: BTreeMap::new(),
            checked_at: Instant::now(),
        }
    }

    /// Starts and steers the throttles, if `every` so long has passed.
    pub fn check(&mut self, every: Duration, coverage: &Coverage) {
        let now = Instant::now();
        let elapsed = now - self.checked_at;
        if elapsed < every {
            return;
        }
        self.checked_at = now;
        let mut accounts = std::mem::take(&mut self.accounts);
        let mut strained = Vec::new();
        for record in self.tables.records() {
            let mut account = accounts.remove(&record.serial).unwrap_or_default();
            let recent = account.charge(&record, now);
            if account.spent() + recent.values().sum::<f64>()
                > BRINK * self.share * MINUTE.as_secs_f64()
            {
                strained.extend(self.rein_in(record.pid, &recent, elapsed, coverage));
            }
            self.accounts.insert(record.serial, account);
        }
        let each = self.share / self.throttles.len() as f64;
        for (target, throttle) in &self.throttles {
            // Until an expensive start has left the minute, the windows make do with less.
            let part = if strained.contains(target) {
                1.0 - BRINK
            } else {
                WINDOWS
            };
            throttle.steer(part * each, coverage);
        }
    }

    /// Throttles the busiest family of a process that is still free. Returns all that it uses.
    fn rein_in(
        &mut self,
        pid: u32,
        recent: &BTreeMap<Resource, f64>,
        elapsed: Duration,
        coverage: &Coverage,
    ) -> Vec<Target> {
        let user = coverage.users.get(&pid);
        let targets = |family: Resource| {
            let files = user
                .into_iter()
                .flat_map(move |user| user.of(family.runtime()));
            files.filter_map(move |mapped| Some((mapped.facts.content?, family)))
        };
        let is_free = |family| targets(family).any(|target| !self.throttles.contains_key(&target));
        let free: Vec<_> = recent
            .iter()
            .filter(|&(&family, _)| is_free(family))
            .collect();
        let load = free.iter().map(|&(_, cost)| cost).sum::<f64>() / elapsed.as_secs_f64();
        if load > REST * self.share
            && let Some((&busiest, _)) = free.into_iter().max_by(|a, b| a.1.total_cmp(b.1))
        {
            log::warn!(
                "probes cost process {pid} more than --overhead-budget allows, so {busiest} is now counted in windows"
            );
            for target in targets(busiest) {
                self.throttles
                    .entry(target)
                    .or_insert_with(|| Throttle::start(target, Arc::clone(&self.tables)));
            }
        }
        recent.keys().flat_map(|&family| targets(family)).collect()
    }

    /// What each throttle has found since the last call.
    pub fn take_windows(&mut self) -> BTreeMap<Target, Windows> {
        let windows = self
            .throttles
            .iter()
            .filter_map(|(&target, throttle)| Some((target, throttle.take_windows()?)))
            .collect();
        self.throttles.retain(|(_, family), throttle| {
            let ended = throttle.has_ended();
            if ended {
                log::info!("{family} fits the overhead budget again, and every call is counted");
            }
            !ended
        });
        windows
    }
}
