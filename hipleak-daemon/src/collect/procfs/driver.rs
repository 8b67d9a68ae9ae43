//! amdgpu's memory for a process, summed over its GPUs.

use super::{Host, ProcessDir};
pub use crate::collect::gpu::fdinfo::{Client, parse_client};
use crate::collect::gpu::{amdgpu, headroom, total};

/// A process's memory in the driver, over all GPUs, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DriverMemory {
    /// Video memory.
    pub vram: u64,
    /// Host memory that the driver holds for the GPUs.
    pub gtt: u64,
    /// How far `vram` can grow until one GPU is full, if it grows on each as it is spread now.
    pub vram_headroom: Option<u64>,
    /// The same for `gtt`. On an APU this is never more than the host's available RAM.
    pub gtt_headroom: Option<u64>,
    /// Whether it holds memory on an APU, where host and GPU share one pool.
    pub apu: bool,
}

impl Host {
    /// What amdgpu holds for a process; none if it has no such GPU open.
    pub fn driver_memory(&self, process: &ProcessDir) -> Option<DriverMemory> {
        let memory = amdgpu::memory(self, process, process.pid())?;
        Some(DriverMemory {
            vram: total(&memory.vram)?,
            gtt: total(&memory.gtt)?,
            vram_headroom: headroom(&memory.vram).map(|(_, bytes)| bytes),
            gtt_headroom: headroom(&memory.gtt).map(|(_, bytes)| bytes),
            apu: memory.apu,
        })
    }
}
