//! A thread that takes one family's probes off a file and puts them back, since both block.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Target;
use crate::agent::attach::{Coverage, Probed, lock};
use crate::catalog::Resource;
use crate::collect::bpf::{Record, Tables};

/// A window and its pause take about this many seconds. Attaching has a cost of its own.
const CYCLE: f64 = 4.0;
const SHORTEST_WINDOW: f64 = 0.1;
const LONGEST_WINDOW: f64 = 1.0;
const LONGEST_PAUSE: f64 = 60.0;
/// How often the counters are read in each half of a window.
const READINGS: u32 = 6;
/// A throttle ends when it has needed no pause for this long.
const CALM: Duration = Duration::from_secs(30);

/// A value for each resource of each process, by its serial.
type BySeries<T> = HashMap<(u32, Resource), T>;

/// What the windows have shown.
pub struct Windows {
    /// How long the probes have been off since the last time that this was taken.
    pub paused: Duration,
    /// How fast each floor moved in the latest window, in objects a second.
    pub rates: BySeries<f64>,
}

#[derive(Default)]
struct Shared {
    /// The share of a core that the windows may cost one process.
    share: f64,
    files: Vec<Weak<Probed>>,
    /// The pids that map the file.
    users: Vec<u32>,
    /// `None` before the first pause.
    rates: Option<BySeries<f64>>,
    paused: Duration,
    paused_since: Option<Instant>,
}

impl Shared {
    fn set_paused(&mut self, paused: bool) {
        self.paused += self
            .paused_since
            .map(|since| since.elapsed())
            .unwrap_or_default();
        self.paused_since = paused.then(Instant::now);
    }
}

pub struct Throttle {
    target: Target,
    shared: Arc<Mutex<Shared>>,
    thread: Option<JoinHandle<()>>,
}

impl Throttle {
    /// The thread waits for the first [`Throttle::steer`].
    pub fn start(target: Target, tables: Arc<Tables>) -> Self {
        let shared = Arc::default();
        let cycles = Cycles {
            family: target.1,
            tables,
            shared: Arc::downgrade(&shared),
        };
        let thread = thread::Builder::new()
            .name("throttle".into())
            .spawn(move || {
                while cycles.with(|shared| shared.share == 0.0) == Some(true) {
                    thread::park();
                }
                cycles.run();
            });
        Self {
            target,
            shared,
            thread: thread.ok(),
        }
    }

    pub fn steer(&self, share: f64, coverage: &Coverage) {
        let content = self.target.0;
        let files = coverage.probed.iter().filter(|(of, _)| *of == content);
        let users = coverage.users.iter().filter(|(_, user)| user.maps(content));
        let mut shared = lock(&self.shared);
        (shared.share, shared.files, shared.users) = (
            share,
            files.map(|(_, file)| file.clone()).collect(),
            users.map(|(&pid, _)| pid).collect(),
        );
        self.thread
            .iter()
            .for_each(|thread| thread.thread().unpark());
    }

    pub fn take_windows(&self) -> Option<Windows> {
        let mut shared = lock(&self.shared);
        let under_way = shared
            .paused_since
            .as_mut()
            .map(|since| std::mem::replace(since, Instant::now()).elapsed());
        Some(Windows {
            rates: shared.rates.clone()?,
            paused: std::mem::take(&mut shared.paused) + under_way.unwrap_or_default(),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

struct Cycles {
    family: Resource,
    tables: Arc<Tables>,
    shared: Weak<Mutex<Shared>>,
}

impl Cycles {
    /// `None` once the throttle has been dropped.
    fn with<T>(&self, visit: impl FnOnce(&mut Shared) -> T) -> Option<T> {
        self.shared
            .upgrade()
            .map(|shared| visit(&mut lock(&shared)))
    }

    fn run(&self) -> Option<()> {
        let (mut window, mut needed_at) = (SHORTEST_WINDOW, Instant::now());
        let mut was_failing = false;
        while needed_at.elapsed() < CALM {
            let (start, before) = (Instant::now(), self.records()?);
            if let Err(error) = self.resume()? {
                if !std::mem::replace(&mut was_failing, true) {
                    log::warn!("cannot count {} again: {error:#}", self.family);
                }
                // Nothing can be measured, so the last rates stand.
                needed_at = Instant::now();
                thread::sleep(Duration::from_secs_f64(CYCLE));
                continue;
            }
            was_failing = false;
            let rates = self.measure(Duration::from_secs_f64(window))?;
            let share = self.with(|shared| shared.share)?;
            let load = self.highest_cost(&before)? / start.elapsed().as_secs_f64();
            window = (CYCLE * share / load).clamp(SHORTEST_WINDOW, LONGEST_WINDOW);
            self.with(|shared| {
                shared.rates = (load > share || shared.rates.is_some()).then_some(rates);
            })?;
            if load > share {
                self.pause()?;
                // The jitter keeps the windows out of step with a periodic workload.
                let owed = self.highest_cost(&before)? / share - start.elapsed().as_secs_f64();
                thread::sleep(Duration::from_secs_f64(
                    (owed * (1.0 + fastrand::f64() / 4.0)).clamp(0.0, LONGEST_PAUSE),
                ));
                needed_at = Instant::now();
            }
        }
        Some(())
    }

    /// Puts the probes back on. If that fails for any file, the pause goes on.
    fn resume(&self) -> Option<anyhow::Result<()>> {
        let mut outcome = Ok(());
        for file in self.files()? {
            outcome = outcome.and(file.resume(self.family));
        }
        self.with(|shared| shared.set_paused(outcome.is_err()))?;
        Some(outcome)
    }

    fn pause(&self) -> Option<()> {
        self.files()?.for_each(|file| file.pause(self.family));
        self.with(|shared| shared.set_paused(true))
    }

    fn files(&self) -> Option<impl Iterator<Item = Arc<Probed>>> {
        let files = self.with(|shared| shared.files.clone())?;
        Some(files.into_iter().filter_map(|file| file.upgrade()))
    }

    /// Compares the floors of a window's halves, which short-lived objects do not move.
    fn measure(&self, window: Duration) -> Option<BySeries<f64>> {
        let half = || {
            let (start, mut floors) = (Instant::now(), BySeries::<i64>::new());
            for _ in 0..READINGS {
                for record in self.records()? {
                    for (&resource, counter) in record
                        .counters
                        .iter()
                        .filter(|(resource, _)| resource.family() == self.family)
                    {
                        let floor = floors.entry((record.serial, resource)).or_insert(i64::MAX);
                        *floor = counter.balance.min(*floor);
                    }
                }
                thread::sleep(window / (2 * READINGS));
            }
            Some((floors, start.elapsed().as_secs_f64()))
        };
        // Objects from the pause are released first, with no acquires to match.
        thread::sleep(window / (2 * READINGS));
        let ((first, apart), (second, _)) = (half()?, half()?);
        Some(
            first
                .into_iter()
                .filter_map(|(series, floor)| {
                    Some((series, (second.get(&series)? - floor) as f64 / apart))
                })
                .collect(),
        )
    }

    /// The most that the family has cost any one process since `before`, in seconds.
    fn highest_cost(&self, before: &[Record]) -> Option<f64> {
        let earlier = |serial| {
            before
                .iter()
                .find(|record| record.serial == serial)
                .map_or(0.0, |record| record.cost_of(self.family))
        };
        Some(
            self.records()?
                .iter()
                .map(|record| record.cost_of(self.family) - earlier(record.serial))
                .fold(0.0, f64::max),
        )
    }

    fn records(&self) -> Option<Vec<Record>> {
        let mut records = self.tables.records();
        self.with(|shared| {
            records.retain(|record| shared.users.binary_search(&record.pid).is_ok());
        })?;
        Some(records)
    }
}
