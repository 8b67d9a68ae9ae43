//! Puts the page sampler on one process. Its programs are loaded when they are first needed.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData};
use aya::programs::raw_trace_point::RawTracePointLink;
use aya::programs::{PerfEvent, ProgramFd};
use hipleak_common::PageSampling;
use perf_event_open_sys::{bindings as perf, ioctls};

use super::{Attacher, Plain, loaded};
use crate::collect::procfs::ProcessDir;

/// Each thread takes a descriptor.
const MOST_THREADS: usize = 4096;

/// What the sampled processes share.
pub struct PageProbes {
    attacher: Arc<Attacher>,
    table: Mutex<HashMap<MapData, u32, Plain<PageSampling>>>,
    /// The tracepoint fires for every process on the host, so it is on only while one is sampled.
    mappings: Mutex<Weak<RawTracePointLink>>,
}

/// The sampler on one process. It starts out paused, and dropping it takes it off.
pub struct PageLink {
    probes: Arc<PageProbes>,
    pid: u32,
    /// One for each thread that there was. Those that start later inherit theirs.
    faults: Vec<OwnedFd>,
    is_on: bool,
    _mappings: Arc<RawTracePointLink>,
}

impl PageProbes {
    pub fn new(attacher: Arc<Attacher>) -> Result<Arc<Self>> {
        let table = attacher.with_object(|ebpf| super::tables::take(ebpf, "PAGE_SAMPLED"))?;
        Ok(Arc::new(Self {
            attacher,
            table: Mutex::new(table),
            mappings: Mutex::default(),
        }))
    }

    pub fn attach(self: &Arc<Self>, process: &ProcessDir) -> Result<PageLink> {
        let program = self.fault_program()?;
        let (mut faults, mut known) = (Vec::new(), BTreeSet::new());
        // A thread may start from one that has no event yet. Should it get two, one sample wins.
        for _ in 0..2 {
            for thread in process.threads()?.filter(|&thread| known.insert(thread)) {
                ensure!(
                    faults.len() < MOST_THREADS,
                    "it has more than {MOST_THREADS} threads"
                );
                match count_faults(thread, &program) {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    event => faults.push(event.context("perf_event_open failed")?),
                }
            }
        }
        Ok(PageLink {
            probes: Arc::clone(self),
            pid: process.pid(),
            faults,
            is_on: false,
            _mappings: self.watch_mappings()?,
        })
    }

    fn fault_program(&self) -> Result<ProgramFd> {
        const NAME: &str = "page_fault";
        self.attacher.with_object(|ebpf| {
            let program: &mut PerfEvent = ebpf.program_mut(NAME).context(NAME)?.try_into()?;
            loaded(program.load(), NAME)?;
            Ok(program.fd()?.try_clone()?)
        })
    }

    fn watch_mappings(&self) -> Result<Arc<RawTracePointLink>> {
        let mut shared = self.mappings.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(link) = shared.upgrade() {
            return Ok(link);
        }
        let link = Arc::new(
            self.attacher
                .attach_tracepoint("new_mapping", "vm_unmapped_area")?,
        );
        *shared = Arc::downgrade(&link);
        Ok(link)
    }

    fn with_table<T>(
        &self,
        work: impl FnOnce(&mut HashMap<MapData, u32, Plain<PageSampling>>) -> T,
    ) -> T {
        work(&mut self.table.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl PageLink {
    /// Samples under this `serial`, with weights `scale` times their own. Zero is a pause.
    pub fn set(&mut self, serial: u32, scale: u32) -> Result<()> {
        if scale == 0 {
            self.switch(false);
        }
        let sampling = PageSampling {
            serial,
            scale,
            nanoseconds: 0,
        };
        (self.probes).with_table(|table| table.insert(self.pid, Plain(sampling), 0))?;
        self.switch(scale > 0);
        Ok(())
    }

    /// What it has cost the process since it was last set.
    pub fn cost(&self) -> Duration {
        let sampling = self.probes.with_table(|table| table.get(&self.pid, 0));
        Duration::from_nanos(sampling.map_or(0, |Plain(sampling)| sampling.nanoseconds))
    }

    fn switch(&mut self, on: bool) {
        if std::mem::replace(&mut self.is_on, on) == on {
            return;
        }
        let request = if on { ioctls::ENABLE } else { ioctls::DISABLE };
        for event in &self.faults {
            // SAFETY: both requests take a perf event and flags, and touch no memory.
            unsafe { request(event.as_raw_fd(), 0) };
        }
    }
}

impl Drop for PageLink {
    fn drop(&mut self) {
        // It is missing if it was never set.
        let _ = self.probes.with_table(|table| table.remove(&self.pid));
    }
}

/// A disabled event that runs `program` on each fault of a thread, and of the threads it starts.
fn count_faults(thread: u32, program: &ProgramFd) -> io::Result<OwnedFd> {
    let mut wish = perf::perf_event_attr {
        type_: perf::PERF_TYPE_SOFTWARE,
        size: perf::PERF_ATTR_SIZE_VER7,
        config: perf::PERF_COUNT_SW_PAGE_FAULTS.into(),
        sample_type: perf::PERF_SAMPLE_ADDR.into(),
        ..Default::default()
    };
    wish.__bindgen_anon_1.sample_period = 1;
    wish.set_disabled(1);
    wish.set_inherit(1);
    wish.set_inherit_thread(1);
    wish.set_remove_on_exec(1);
    let (thread, flags) = (thread.cast_signed(), perf::PERF_FLAG_FD_CLOEXEC.into());
    // SAFETY: `wish` is whole and outlives the call. A result that is not negative is a new
    // descriptor, which nothing else owns. The request takes a program's descriptor as a number.
    unsafe {
        let event = perf_event_open_sys::perf_event_open(&raw mut wish, thread, -1, -1, flags);
        if event < 0 {
            return Err(io::Error::last_os_error());
        }
        let event = OwnedFd::from_raw_fd(event);
        if ioctls::SET_BPF(
            event.as_raw_fd(),
            program.as_fd().as_raw_fd().cast_unsigned(),
        ) < 0
        {
            return Err(io::Error::last_os_error());
        }
        Ok(event)
    }
}
