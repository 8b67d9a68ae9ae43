//! The lives of processes, on a simulated host.

mod alarms;
mod deaths;
mod layers;
mod lifecycle;
mod limits;
mod pauses;
mod purity;
mod traffic;

use std::collections::BTreeMap;

use super::{Checkpoint, Tracked, Tracker};
use crate::catalog::{Resource, Runtime};
use crate::model::observation::*;
use crate::model::*;

pub const START: f64 = 1_790_000_000.0;
pub const INTERVAL: f64 = 5.0;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A host that answers the tracker's commands at once.
pub struct Host {
    pub tracker: Tracker,
    pub at: f64,
    /// The seconds that a step takes.
    pub interval: f64,
    pub programs: BTreeMap<u32, Program>,
    /// The last reports of the processes that have ended.
    pub ended: Vec<Process>,
    pub snapshot: Snapshot,
    /// All that the tracker saw in the last step.
    pub seen: Vec<Observation>,
    pub commands: Vec<Command>,
    /// Whether the usage jobs hang.
    pub hangs: bool,
    next: Sample,
    serials: u32,
}

pub struct Program {
    pub sample: ProcessSample,
    pub unit: String,
    pub amounts: BTreeMap<Quantity, u64>,
    /// Each with its pool and its size.
    pub limits: Vec<(Limit, Option<u64>, u64)>,
    /// Whose its descriptors are.
    pub owner: Option<Owner>,
    /// From sockets, since its usage was last read.
    pub received: u64,
}

impl Program {
    pub fn count(&mut self, resource: Resource) -> &mut Count {
        self.sample
            .calls
            .as_mut()
            .unwrap()
            .counts
            .entry(resource)
            .or_default()
    }

    pub fn acquire(&mut self, resource: Resource, objects: u32) {
        let count = self.count(resource);
        count.acquired += u64::from(objects);
        count.balance += i64::from(objects);
    }

    pub fn release_all(&mut self, resource: Resource) {
        let count = self.count(resource);
        (count.released, count.balance) = (count.acquired, 0);
    }

    pub fn add(&mut self, quantity: Quantity, amount: u64) {
        *self.amounts.entry(quantity).or_default() += amount;
    }

    pub fn read(&mut self, bytes: u64) {
        *self.sample.input_bytes.get_or_insert(0) += bytes;
    }

    pub fn map(&mut self, bytes: u64) {
        self.read(bytes);
        *self.sample.mapped_bytes.get_or_insert(0) += bytes;
    }

    pub fn limit(&mut self, limit: Limit, pool: Option<u64>, size: u64) -> &mut Self {
        self.limits.push((limit, pool, size));
        self
    }

    pub fn found_late(&mut self) {
        for mapped in self.sample.libraries.iter_mut().flatten() {
            (mapped.late, mapped.witnessed) = (true, false);
        }
    }
}

impl Host {
    pub fn new() -> Self {
        Self {
            tracker: Tracker::new(Sensitivity::Normal),
            at: START,
            interval: INTERVAL,
            programs: BTreeMap::new(),
            ended: Vec::new(),
            snapshot: Snapshot::default(),
            seen: Vec::new(),
            commands: Vec::new(),
            hangs: false,
            next: Sample::default(),
            serials: 0,
        }
    }

    /// Starts a HIP program of 100 MiB in a unit, seen from birth.
    pub fn start(&mut self, pid: u32, unit: &str) -> &mut Program {
        let library = |runtime: Runtime| MappedLibrary {
            info: RuntimeInfo {
                runtime,
                version: "7.1".into(),
                path: format!("/lib/{}.so", runtime.library_stem()),
                build_id: None,
                advisories: Vec::new(),
            },
            status: LibraryStatus::Attached,
            reason: None,
            disabled: BTreeMap::new(),
            late: false,
            witnessed: true,
        };
        self.serials += 1;
        let program = Program {
            sample: ProcessSample {
                id: ProcessId {
                    pid,
                    start_ticks: self.serials.into(),
                },
                comm: "server".into(),
                started_at: self.at,
                calls: Some(Calls {
                    root_pid: pid,
                    serial: self.serials,
                    ..Calls::default()
                }),
                program: Some(self.serials.into()),
                libraries: Some([Runtime::Hsa, Runtime::Hip].map(library).into()),
                ..ProcessSample::default()
            },
            unit: unit.into(),
            amounts: [(Quantity::Memory, 100 * MIB)].into(),
            limits: vec![(Limit::HostMemory, Some(0), 1024 * GIB)],
            owner: None,
            received: 0,
        };
        self.programs.insert(pid, program);
        self.program(pid)
    }

    pub fn program(&mut self, pid: u32) -> &mut Program {
        self.programs.get_mut(&pid).unwrap()
    }

    pub fn exec(&mut self, pid: u32) -> &mut Program {
        let old = self.programs.remove(&pid).unwrap();
        let new = self.start(pid, &old.unit);
        (new.sample.id, new.sample.started_at) = (old.sample.id, old.sample.started_at);
        new
    }

    /// Ends a process, and returns its last report.
    pub fn exit(&mut self, pid: u32, status: ExitStatus) -> Process {
        let calls = self.programs.remove(&pid).unwrap().sample.calls.unwrap();
        let failed = calls
            .counts
            .iter()
            .map(|(&resource, count)| (resource, count.failed))
            .collect();
        self.next.exits.push(Exit {
            serial: calls.serial,
            status,
            failed,
        });
        self.step();
        self.ended.last().unwrap().clone()
    }

    pub fn oom_kill(&mut self, pid: u32) -> Process {
        self.next.oom_victims.push(pid);
        self.exit(pid, ExitStatus::Signal(libc::SIGKILL))
    }

    /// Restarts hipleak through its stored form, after a pause. The kernel's counters begin again.
    pub fn restart(&mut self, pause: f64) {
        let stored = serde_json::to_string(&self.tracker.checkpoint()).unwrap();
        self.tracker = Tracker::new(Sensitivity::Normal);
        self.tracker
            .restore(serde_json::from_str::<Checkpoint>(&stored).unwrap());
        self.at += pause;
        for program in self.programs.values_mut() {
            program.sample.calls.as_mut().unwrap().counts.clear();
            program.found_late();
        }
    }

    /// Lets one process work for so many seconds, or until it has no headroom left. `work` gets the
    /// seconds so far before each sample. Returns them for the first sample that found it critical.
    pub fn run(
        &mut self,
        pid: u32,
        seconds: u32,
        mut work: impl FnMut(&mut Program, u32),
    ) -> Option<f64> {
        let mut critical = None;
        for second in (5..=seconds).step_by(5) {
            work(self.program(pid), second);
            self.step();
            critical = critical.or(self.process(pid).critical.map(|_| second.into()));
            if self.process(pid).headroom.values().any(|&left| left == 0) {
                break;
            }
        }
        critical
    }

    pub fn step(&mut self) {
        self.at += self.interval;
        let mut sample = Sample {
            at: self.at,
            ..std::mem::take(&mut self.next)
        };
        for program in self.programs.values_mut() {
            program.sample.cpu_seconds += 1.0;
            program.sample.memory = Some(program.amounts[&Quantity::Memory]);
            sample.processes.push(program.sample.clone());
        }
        self.seen.clear();
        self.commands = self.observe(Observation::Sample(sample.into()));
        for command in self.commands.clone() {
            match command {
                Command::ReadWorkload(id) => {
                    let unit = self.programs[&id.pid].unit.clone();
                    self.observe(Observation::Workload(
                        id,
                        Workload {
                            unit,
                            ..Workload::default()
                        },
                    ));
                }
                Command::ReadUsage(id, counts_received) if !self.hangs => {
                    let received = std::mem::take(&mut self.program(id.pid).received);
                    let usage = Usage {
                        received_bytes: received * u64::from(counts_received),
                        ..self.usage(id.pid)
                    };
                    self.observe(Observation::Usage(id, usage));
                }
                _ => {}
            }
        }
        let round = self.tracker.round(usize::MAX);
        self.ended.extend(round.ended);
        self.snapshot = round.snapshot;
    }

    pub fn observe(&mut self, observation: Observation) -> Vec<Command> {
        self.seen.push(observation.clone());
        self.tracker.observe(observation)
    }

    fn usage(&self, pid: u32) -> Usage {
        let program = &self.programs[&pid];
        let room = |&(limit, pool, size): &(Limit, Option<u64>, u64)| {
            let sharing = self.programs.iter().filter(|(other, program)| {
                **other == pid || (pool.is_some() && program.limits.contains(&(limit, pool, size)))
            });
            let used: u64 = sharing
                .filter_map(|(_, program)| program.amounts.get(&limit.counts()[0]))
                .sum();
            Headroom {
                limit,
                pool,
                left: size.saturating_sub(used),
            }
        };
        let mut amounts = program.amounts.clone();
        amounts.remove(&Quantity::Memory);
        Usage {
            at: self.at,
            amounts,
            owners: program
                .owner
                .map(|owner| (Quantity::Descriptors, owner))
                .into_iter()
                .collect(),
            headroom: program.limits.iter().map(room).collect(),
            ..Usage::default()
        }
    }

    #[track_caller]
    pub fn process(&self, pid: u32) -> &Process {
        self.snapshot
            .processes
            .iter()
            .find(|process| process.pid == pid)
            .unwrap()
    }

    pub fn tracked(&self, pid: u32) -> &Tracked {
        &self.tracker.processes()[&pid]
    }

    /// The level of a process's first resource, and how exact it is.
    #[track_caller]
    pub fn level(&self, pid: u32) -> (u64, Accuracy) {
        let used = &self.process(pid).resources[0];
        (used.outstanding, used.accuracy)
    }

    /// Has a process leak events until that is called.
    pub fn flood(&mut self, pid: u32) {
        self.run(pid, 180, |program, _| {
            program.acquire(Resource::HipEvent, 10_000);
        });
        assert_eq!(self.process(pid).state, State::Leaking);
    }
}

/// A site in a program's own function.
pub fn site(function: &str) -> crate::analysis::ledger::Summary {
    let frames = [("libamdhip64.so", "hipEventCreate"), ("server", function)];
    crate::analysis::ledger::Summary {
        objects: 1e9,
        has_gaps: false,
        ages: Vec::new(),
        sites: vec![crate::output::fixtures::site(1.0, 0.5, &frames)],
    }
}
