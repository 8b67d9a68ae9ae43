//! What the helper says of all GPUs.

use std::collections::BTreeMap;

use crate::collect::gpu::{GpuMemory, Share};
use crate::collect::procfs::read;
use crate::text::printable;

#[derive(Debug, Default)]
pub struct Reply {
    version: String,
    /// By name. A MIG instance is a GPU of its own.
    gpus: BTreeMap<String, Gpu>,
}

#[derive(Debug, Default)]
struct Gpu {
    free: Option<u64>,
    /// By pid. One that computes and draws is listed twice, with the same figure.
    processes: BTreeMap<u32, u64>,
}

impl Reply {
    /// Fails with NVML's own message.
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        let (mut reply, mut gpu) = (Self::default(), None);
        for (key, value) in read::lines(text).filter_map(|line| read::split(line, " ")) {
            match (key, &mut gpu) {
                (b"error", _) => return Err(printable(value)),
                (b"driver", _) => reply.version = printable(value),
                (b"gpu", _) => gpu = Some(reply.gpus.entry(printable(value)).or_default()),
                (b"free", Some(gpu)) => gpu.free = read::decimal(value),
                (b"process", Some(gpu)) => gpu.processes.extend(parse_process(value)),
                _ => {}
            }
        }
        Ok(reply)
    }

    /// The memory of the first of these pids that is listed.
    pub fn memory_of(&self, pids: [u32; 2]) -> Option<GpuMemory> {
        let shares = |pid| {
            let share = |(name, gpu): (&String, &Gpu)| {
                Some(Share {
                    gpu: name.clone(),
                    held: *gpu.processes.get(&pid)?,
                    free: gpu.free,
                })
            };
            self.gpus.iter().filter_map(share).collect::<Vec<_>>()
        };
        Some(GpuMemory {
            driver: format!("nvidia {}", self.version).trim_end().to_owned(),
            vram: (pids.into_iter().map(shares)).find(|shares| !shares.is_empty())?,
            ..GpuMemory::default()
        })
    }
}

fn parse_process(text: &[u8]) -> Option<(u32, u64)> {
    let (pid, bytes) = read::split(text, " ")?;
    Some((read::decimal(pid)?, read::decimal(bytes)?))
}
