//! What a process uses, and the limits that are not a cgroup's.

use std::io;

use rustix::fs::{AtFlags, PROC_SUPER_MAGIC};

use super::{Host, ProcessDir, read};

/// Anonymous memory, shared memory and swap in `/proc/PID/status`, in bytes.
///
/// CUDA's pinned memory is shared memory. `VmPin` and `VmLck` would count the same pages again.
pub fn parse_memory(status: &[u8]) -> Option<u64> {
    (["RssShmem:", "VmSwap:"].iter())
        .filter_map(|key| read::size(status, key))
        .try_fold(read::size(status, "RssAnon:")?, u64::checked_add)
}

/// The soft limit on open files in `/proc/PID/limits`.
pub fn parse_descriptor_limit(limits: &[u8]) -> Option<u64> {
    match read::words(read::field(limits, "Max open files")?).next()? {
        b"unlimited" => Some(u64::MAX),
        soft => read::decimal(soft),
    }
}

/// What is left of the host's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FreeMemory {
    /// Free and reclaimable RAM.
    pub ram: u64,
    /// Free swap.
    pub swap: u64,
}

/// Parses `/proc/meminfo`.
pub fn parse_free_memory(meminfo: &[u8]) -> Option<FreeMemory> {
    Some(FreeMemory {
        ram: read::size(meminfo, "MemAvailable:")?,
        swap: read::size(meminfo, "SwapFree:").unwrap_or(0),
    })
}

impl ProcessDir {
    /// The memory that cannot be dropped like a cache, in bytes: anonymous, shared and swapped.
    pub fn memory(&self) -> io::Result<u64> {
        // The lines are missing once an exiting thread has let go of its memory.
        parse_memory(&self.read("status")?).ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// The bytes that it has read so far, plus those that it has mapped from files now.
    ///
    /// This falls when a file is unmapped, so add up its rises. Sockets count where they are read
    /// with `read`; the kernel keeps no count of `recv`. It never waits for the mmap lock.
    pub fn input_bytes(&self) -> io::Result<u64> {
        let mapped =
            read::size(&self.read("status")?, "RssFile:").ok_or(io::ErrorKind::NotFound)?;
        // A kernel without I/O accounting has no such file.
        let accounts = self.read("io").unwrap_or_default();
        let count = |key| read::size(&accounts, key).unwrap_or(0);
        // What came from storage overlaps with both, but alone has io_uring and unmapped files.
        Ok((count("rchar:").saturating_add(mapped)).max(count("read_bytes:")))
    }

    /// How many descriptors it has open.
    pub fn descriptors(&self) -> io::Result<u64> {
        // From Linux 6.2 the folder's size is the count, which saves listing it.
        let folder = rustix::fs::statat(&self.folder, "fd", AtFlags::empty());
        if let Ok(count @ 1..) = u64::try_from(folder.map_err(read::gone_is_not_found)?.st_size)
            && rustix::fs::fstatfs(&self.folder)?.f_type == PROC_SUPER_MAGIC
        {
            return Ok(count);
        }
        Ok(read::numbered(&self.folder, "fd")?.count() as u64)
    }

    /// How many descriptors it may open.
    pub fn descriptor_limit(&self) -> io::Result<u64> {
        parse_descriptor_limit(&self.read("limits")?).ok_or_else(|| read::malformed("limits"))
    }

    /// How many mappings it has. The kernel prints them all for this, so it is the dearest figure.
    pub fn mapping_count(&self) -> io::Result<u64> {
        let mut count = 0;
        read::each_line(read::open(&self.folder, "maps")?, |line| {
            count += u64::from(!line.ends_with(b" [vsyscall]"));
        })?;
        // Every live process maps something.
        (count > 0)
            .then_some(count)
            .ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}

impl Host {
    /// How many mappings a process may have.
    pub fn max_map_count(&self) -> io::Result<u64> {
        read::number(self.0.procfs.join("sys/vm/max_map_count"))
    }

    /// How far anonymous memory can grow before the host runs out: available RAM plus free swap.
    pub fn available_memory(&self) -> io::Result<u64> {
        let free = self.free_memory()?;
        Ok(free.ram.saturating_add(free.swap))
    }

    pub(in crate::collect) fn free_memory(&self) -> io::Result<FreeMemory> {
        let meminfo = read::file(self.0.procfs.join("meminfo"))?;
        parse_free_memory(&meminfo).ok_or_else(|| read::malformed("meminfo"))
    }
}
