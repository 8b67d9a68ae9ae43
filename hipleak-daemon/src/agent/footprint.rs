//! What the kernel charges a process with, whatever its calls say.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

use super::worker::Worker;
use crate::analysis::verdict::{Growth, Trend};
use crate::collect::procfs::{DriverMemory, Host, ProcessDir};
use crate::model::{self, Gauge};

/// The dear figures of all processes together get one part in this many of a core.
const THRIFT: u32 = 200;
/// Yet each process is read at least this often.
const LONGEST_REST: Duration = Duration::from_mins(1);

/// The figures that are dear to read, or that wait for a lock of the process.
pub struct Reading {
    descriptors: Option<u64>,
    descriptor_limit: Option<u64>,
    mappings: Option<u64>,
    driver: Option<DriverMemory>,
    at: f64,
    took: Duration,
}

/// Reads the process with a pid, for the tracked process with an id.
pub type Reader = Worker<(u32, u64), (u32, u64, Option<Reading>)>;

pub fn start(host: Host) -> Result<Reader> {
    Worker::start("footprint", 1024, move |(pid, id)| {
        (pid, id, read(&host, pid))
    })
}

fn read(host: &Host, pid: u32) -> Option<Reading> {
    let start = cpu_time();
    let process = host.process(pid).ok()?;
    let reading = Reading {
        descriptors: process.descriptors().ok(),
        descriptor_limit: process.descriptor_limit().ok(),
        mappings: process.mapping_count().ok(),
        driver: host.driver_memory(&process),
        at: super::unix_seconds(),
        took: cpu_time().saturating_sub(start),
    };
    // A process that exits meanwhile seems to have released everything.
    process.memory().ok().map(|_| reading)
}

/// This thread's. On a busy host the time that passes is mostly a wait for a core.
fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

/// One figure and its trend.
#[derive(Default)]
pub struct Figure {
    pub value: Option<u64>,
    trend: Trend,
}

impl Figure {
    fn observe(&mut self, at: f64, value: Option<u64>) {
        if let Some(value) = value {
            self.value = Some(value);
            self.trend.observe(at, value as f64);
        }
    }

    /// Its growth, if it grows.
    pub fn growth(&self) -> Option<Growth> {
        Some(self.trend.growth()).filter(|growth| growth.per_second > 0.0)
    }

    fn describe(&self) -> Option<Gauge> {
        Some(Gauge {
            value: self.value?,
            growth_per_second: self.trend.growth_per_second(),
            history: self.trend.history(),
            sites: Vec::new(),
        })
    }
}

#[derive(Default)]
pub struct Footprint {
    pub memory: Figure,
    pub vram: Figure,
    pub gtt: Figure,
    pub descriptors: Figure,
    pub mappings: Figure,
    pub descriptor_limit: Option<u64>,
    pub driver: Option<DriverMemory>,
    not_before: Option<Instant>,
    under_way: bool,
}

impl Footprint {
    /// Reads the cheap figures, and has the dear ones read through `ask` if they are due.
    pub fn observe(&mut self, at: f64, process: &ProcessDir, ask: impl FnOnce() -> bool) {
        self.memory.observe(at, process.memory().ok());
        if !self.under_way && self.not_before.is_none_or(|at| Instant::now() >= at) {
            self.under_way = ask();
        }
    }

    /// Takes the dear figures of one among so many `processes`.
    pub fn settle(&mut self, reading: Option<Reading>, processes: u32) {
        self.under_way = false;
        let Some(reading) = reading else { return };
        self.not_before =
            Some(Instant::now() + (reading.took * THRIFT * processes).min(LONGEST_REST));
        // A process that has closed the GPU holds nothing there any more.
        let driver = reading
            .driver
            .or(self.driver.map(|_| DriverMemory::default()));
        self.vram
            .observe(reading.at, driver.map(|driver| driver.vram));
        self.gtt
            .observe(reading.at, driver.map(|driver| driver.gtt));
        self.descriptors.observe(reading.at, reading.descriptors);
        self.mappings.observe(reading.at, reading.mappings);
        (self.descriptor_limit, self.driver) = (reading.descriptor_limit, driver);
    }

    pub fn describe(&self) -> model::Footprint {
        model::Footprint {
            memory: self.memory.describe(),
            vram: self.vram.describe(),
            gtt: self.gtt.describe(),
            descriptors: self.descriptors.describe(),
            mappings: self.mappings.describe(),
        }
    }
}
