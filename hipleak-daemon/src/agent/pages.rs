//! Samples the new pages of the processes that the tracker names, within a share of their time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::work_queue::{Settings, WorkQueue};
use crate::analysis::ledger::{Ledger, Page, Residence};
use crate::collect::bpf::{PageLink, PageProbes};
use crate::collect::procfs::{Host, PageMap, ProcessDir};
use crate::model::Collector;
use crate::model::observation::{Pages, ProcessId};

/// The share of a process's CPU time that sampling may cost it, by its own estimate.
const SHARE: f64 = 0.005;
/// A process counts as using at least this part of a core, and at most a whole one.
const LEAST_BUSY: f64 = 0.1;
/// The part of the overhead budget that it may take, which the probes' throttle leaves free.
const PART_OF_BUDGET: f64 = 0.1;
/// The time between two looks at a process's sampled pages.
const STEP: Duration = Duration::from_secs(1);
/// The probes count their serials up from one, and never get here.
const FIRST_SERIAL: u32 = 1 << 31;

pub struct PageSampler {
    host: Host,
    probes: Arc<PageProbes>,
    share: f64,
    queue: WorkQueue,
    sessions: BTreeMap<ProcessId, Session>,
    started: u32,
    stepped_at: Instant,
}

/// One spell of sampling one process.
struct Session {
    /// Names its samples in the ledger.
    serial: u32,
    since: Instant,
    is_wanted: bool,
    /// A job holds a reference, and has the switch, for as long as it runs.
    shared: Arc<Mutex<Shared>>,
}

#[derive(Default)]
struct Shared {
    switch: Option<Switch>,
    found: Vec<(Page, Residence)>,
    cost: f64,
    failure: Option<String>,
}

/// Has the sampler on only while the process's share of time pays for it.
struct Switch {
    link: PageLink,
    /// The seconds that it has cost in all, and those that the share has yet to pay for.
    cost: f64,
    debt: f64,
    /// The last step, and the process's CPU time then.
    stepped: (Instant, f64),
    /// For how many steps it has been off.
    missed: u32,
}

impl PageSampler {
    pub fn new(host: Host, probes: Arc<PageProbes>, budget: Option<f64>) -> Self {
        Self {
            host,
            probes,
            share: budget.map_or(SHARE, |budget| SHARE.min(budget * PART_OF_BUDGET)),
            queue: WorkQueue::new(Settings {
                name: "pages",
                threads: 1,
                backlog: 2,
                timeout: Duration::from_secs(30),
            }),
            sessions: BTreeMap::new(),
            started: 0,
            stepped_at: Instant::now(),
        }
    }

    /// Starts or goes on sampling a process, and sums up what it has found by `now`.
    pub fn sample<S>(&mut self, id: ProcessId, ledger: &Ledger<S>, now: f64) -> Pages {
        let session = self.sessions.entry(id).or_insert_with(|| {
            self.started += 1;
            Session {
                serial: FIRST_SERIAL | self.started,
                since: Instant::now(),
                is_wanted: true,
                shared: Arc::default(),
            }
        });
        session.is_wanted = true;
        let duration = session.since.elapsed().as_secs_f64();
        let (sites, kept_bytes, resident_bytes) = ledger.page_sites(session.serial, duration, now);
        let shared = lock(&session.shared);
        Pages {
            sites,
            kept_bytes,
            resident_bytes,
            cost_seconds: shared.cost,
            failure: shared.failure.clone(),
        }
    }

    /// Stops sampling the processes that were not asked for since the last call.
    pub fn stop_unwanted(&mut self) {
        let is_over = |_: &_, session: &mut Session| !std::mem::take(&mut session.is_wanted);
        for (id, session) in self.sessions.extract_if(.., is_over) {
            // Closing the events can wait for the kernel.
            self.queue.submit(id.pid.into(), move || {
                drop(session);
                true
            });
        }
    }

    /// Whether samples with this serial are wanted. `None` if it is not one of this sampler's.
    pub fn wants(&self, serial: u32) -> Option<bool> {
        (serial >= FIRST_SERIAL).then(|| self.sessions.values().any(|known| known.serial == serial))
    }

    /// Enters what the last look at each process has found, and starts the next.
    pub fn step<S>(&mut self, ledger: &mut Ledger<S>) {
        if self.stepped_at.elapsed() < STEP {
            return;
        }
        self.stepped_at = Instant::now();
        for (&id, session) in &self.sessions {
            let is_busy = Arc::strong_count(&session.shared) > 1;
            let mut shared = lock(&session.shared);
            if is_busy || shared.failure.is_some() {
                continue;
            }
            for (page, residence) in shared.found.drain(..) {
                ledger.found(session.serial, page, residence);
            }
            let job = Job {
                host: self.host.clone(),
                probes: Arc::clone(&self.probes),
                id,
                serial: session.serial,
                share: self.share,
                pages: ledger.pages(session.serial),
            };
            let shared = Arc::clone(&session.shared);
            self.queue.submit(id.pid.into(), move || job.run(&shared));
        }
    }

    pub fn health(&self) -> (String, Collector) {
        self.queue.health()
    }
}

struct Job {
    host: Host,
    probes: Arc<PageProbes>,
    id: ProcessId,
    serial: u32,
    share: f64,
    pages: Vec<Page>,
}

impl Job {
    fn run(&self, shared: &Mutex<Shared>) -> bool {
        let switch = lock(shared).switch.take();
        match self.look(switch) {
            Ok((switch, found)) => {
                let cost = switch.cost;
                let mut shared = lock(shared);
                (shared.switch, shared.found, shared.cost) = (Some(switch), found, cost);
            }
            // What was found last stays, for the report of its end.
            Err(_) if self.process().is_err() => {}
            Err(error) => {
                log::warn!(
                    "cannot sample the pages of process {}: {error:#}",
                    self.id.pid
                );
                lock(shared).failure = Some(crate::text::printable(error.to_string()));
                return false;
            }
        }
        true
    }

    fn process(&self) -> Result<ProcessDir> {
        let process = self.host.process(self.id.pid)?;
        ensure!(
            process.stat().start_ticks == self.id.start_ticks,
            "it has ended"
        );
        Ok(process)
    }

    fn look(&self, switch: Option<Switch>) -> Result<(Switch, Vec<(Page, Residence)>)> {
        let process = self.process()?;
        let map = PageMap::open(&self.host, &process)
            .context("its pagemap or /proc/kpageflags cannot be read")?;
        let cpu_seconds = process.stat().cpu_seconds;
        let mut switch = match switch {
            Some(switch) => switch,
            None => Switch::new(self.probes.attach(&process)?, cpu_seconds),
        };
        let found = self.pages.iter().map(|&page| match page.frame {
            // During a pause, another page may have taken its place unseen.
            None if switch.missed > 0 => Ok((page, Residence::Gone)),
            frame => Ok((page, map.find(page.address, frame)?)),
        });
        let found = found.collect::<Result<_>>()?;
        switch.step(self.serial, self.share, cpu_seconds)?;
        Ok((switch, found))
    }
}

impl Switch {
    fn new(link: PageLink, cpu_seconds: f64) -> Self {
        Self {
            link,
            cost: 0.0,
            debt: 0.0,
            stepped: (Instant::now(), cpu_seconds),
            missed: 0,
        }
    }

    fn step(&mut self, serial: u32, share: f64, cpu_seconds: f64) -> Result<()> {
        let (then, cpu_then) = std::mem::replace(&mut self.stepped, (Instant::now(), cpu_seconds));
        let elapsed = then.elapsed().as_secs_f64();
        let earned = share * (cpu_seconds - cpu_then).clamp(LEAST_BUSY * elapsed, elapsed);
        let cost = self.link.cost().as_secs_f64();
        self.cost += cost;
        self.debt = (self.debt + cost - earned).max(0.0);
        if self.debt > earned {
            self.missed += 1;
            return self.link.set(serial, 0);
        }
        self.link.set(serial, 1 + std::mem::take(&mut self.missed))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
