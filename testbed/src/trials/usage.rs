//! What a tracer takes from its host, by the kernel's account rather than its own.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use crate::Process;

const BPF_MAP_GET_NEXT_KEY: i32 = 4;
const BPF_MAP_GET_FD_BY_ID: i32 = 14;
const BPF_MAP_TYPE_HASH: u64 = 1;

/// One reading. Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// The time that all its threads have run.
    pub cpu: Duration,
    /// Its resident memory.
    pub resident: u64,
    /// The most that this has been.
    pub peak_resident: u64,
    /// The part of `resident` that is no file: heap and stacks.
    pub anonymous: u64,
    /// The kernel's memory for its BPF maps.
    pub kernel: u64,
    /// Its threads.
    pub threads: u64,
    /// Its open descriptors.
    pub descriptors: usize,
    /// Its BPF links.
    pub links: usize,
    /// The entries of its BPF hash maps.
    pub map_entries: usize,
}

impl Usage {
    /// Reads a live process. It needs root.
    pub fn of(process: &Process) -> Self {
        let pid = process.host_pid();
        let cpu = cpu_time(pid);
        let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process lives");
        let figure = |key| number(&status, key).expect("the process lives");
        let descriptors: Vec<String> = fs::read_dir(format!("/proc/{pid}/fdinfo"))
            .expect("the process lives")
            .filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok())
            .collect();
        let by_id = |key| -> BTreeMap<u64, &str> {
            let infos = descriptors.iter().map(String::as_str);
            infos
                .filter_map(|info| Some((number(info, key)?, info)))
                .collect()
        };
        let maps = by_id("map_id:");
        Self {
            cpu,
            resident: figure("VmRSS:") << 10,
            peak_resident: figure("VmHWM:") << 10,
            anonymous: figure("RssAnon:") << 10,
            kernel: maps
                .values()
                .filter_map(|info| number(info, "memlock:"))
                .sum(),
            threads: figure("Threads:"),
            descriptors: descriptors.len(),
            links: by_id("link_id:").len(),
            map_entries: maps
                .iter()
                .filter(|(_, info)| number(info, "map_type:") == Some(BPF_MAP_TYPE_HASH))
                .map(|(&id, _)| count_keys(id))
                .sum(),
        }
    }
}

fn number(text: &str, key: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// `/proc` gives this only in hundredths of a second.
fn cpu_time(pid: u32) -> Duration {
    let mut clock = 0;
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: each call writes to the one local that it is given.
    let read = unsafe {
        libc::clock_getcpuclockid(pid.cast_signed(), &raw mut clock) == 0
            && libc::clock_gettime(clock, &raw mut time) == 0
    };
    assert!(read, "process {pid} has ended");
    Duration::from_secs(time.tv_sec.cast_unsigned())
        + Duration::from_nanos(time.tv_nsec.cast_unsigned())
}

fn count_keys(map_id: u64) -> usize {
    let bpf = |command: i32, attributes: [u64; 3]| {
        // SAFETY: the kernel reads the attributes, and writes at most one key where they point.
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw const attributes, 24) }
    };
    let map = i32::try_from(bpf(BPF_MAP_GET_FD_BY_ID, [map_id, 0, 0])).unwrap_or(-1);
    assert!(map >= 0, "cannot open BPF map {map_id}");
    // SAFETY: the call has just made this descriptor.
    let map = unsafe { OwnedFd::from_raw_fd(map) };
    // No key is larger than a BPF program's stack.
    let mut key = [0_u8; 512];
    let (map, key) = (map.as_raw_fd().cast_unsigned(), key.as_mut_ptr() as u64);
    let (mut count, mut after) = (0, 0);
    while bpf(BPF_MAP_GET_NEXT_KEY, [map.into(), after, key]) == 0 {
        (count, after) = (count + 1, key);
    }
    count
}
