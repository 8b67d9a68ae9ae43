//! The kernel's events for new executable mappings, forks, execs and exits, through a dummy perf
//! event on each CPU. They arrive within microseconds, where polling `/proc` would cost a core.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use perf_event_open_sys::bindings as perf;
use rustix::mm::{MapFlags, ProtFlags};

use crate::collect::procfs::Mapping;

const PAGE: usize = 4096;
/// Shared out among the CPUs, as these pages count as resident.
const PAGES_IN_ALL: usize = 512;

/// Something that a process did. Pids are those of hipleak's namespace.
#[derive(Debug, PartialEq, Eq)]
pub enum MmapEvent {
    /// It mapped code.
    Mapped(u32, Mapping),
    /// It forked.
    Forked {
        /// The process.
        parent: u32,
        /// The new one.
        child: u32,
    },
    /// It executed a program.
    Executed(u32),
    /// One of its threads exited.
    ThreadExited(u32),
    /// This many events did not fit.
    Lost(u64),
}

/// The events of all CPUs.
pub struct MmapEvents(Vec<Ring>);

impl MmapEvents {
    /// Subscribes to them.
    pub fn open() -> io::Result<Self> {
        let cpus = possible_cpus()?;
        let pages = (PAGES_IN_ALL / cpus.next_power_of_two()).clamp(4, 32);
        let offline = |ring: &io::Result<Ring>| {
            ring.as_ref()
                .is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV))
        };
        let rings = (0..)
            .take(cpus)
            .map(|cpu| Ring::open(cpu, pages))
            .filter(|ring| !offline(ring));
        rings.collect::<io::Result<_>>().map(Self)
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(|ring| ring.event.as_fd())
    }

    /// Takes the waiting events. Those of different CPUs come in no order.
    pub(crate) fn take(&mut self) -> Vec<MmapEvent> {
        self.0
            .iter_mut()
            .flat_map(|ring| parse(&ring.take()))
            .collect()
    }

    /// Whether a ring is too full for the next event. The kernel reports a loss only along with
    /// a later event on the same CPU, which may be long in coming.
    pub(crate) fn may_have_lost(&self) -> bool {
        self.0
            .iter()
            .any(|ring| ring.size - ring.waiting().1 < PAGE)
    }
}

fn possible_cpus() -> io::Result<usize> {
    // SAFETY: `sysconf` only reads.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }).map_err(io::Error::other)
}

/// Reads perf records, as `perf_event_open(2)` lays them out.
pub fn parse(mut records: &[u8]) -> Vec<MmapEvent> {
    let mut events = Vec::new();
    while let Some(size) = field(records, 6)
        .map(u16::from_ne_bytes)
        .filter(|&size| size >= 8)
        && let Some((record, rest)) = records.split_at_checked(size.into())
    {
        events.extend(parse_record(record));
        records = rest;
    }
    events
}

fn parse_record(record: &[u8]) -> Option<MmapEvent> {
    let word = |at| field(record, at).map(u32::from_ne_bytes);
    let long = |at| field(record, at).map(u64::from_ne_bytes);
    let flags = u32::from(u16::from_ne_bytes(field(record, 4)?));
    // A process outside hipleak's namespace has pid 0.
    let pid = word(8).filter(|&pid| pid != 0);
    match word(0)? {
        perf::PERF_RECORD_MMAP2 => {
            let path = record.get(72..)?.split(|&byte| byte == 0).next()?;
            let mapping = Mapping {
                start: long(16)?,
                end: long(16)?.checked_add(long(24)?)?,
                offset: long(32)?,
                device: libc::makedev(word(40)?, word(44)?),
                inode: long(48).filter(|&inode| inode != 0)?,
                path: PathBuf::from(OsStr::from_bytes(path)),
            };
            Some(MmapEvent::Mapped(pid?, mapping))
        }
        perf::PERF_RECORD_FORK if pid != word(12) => Some(MmapEvent::Forked {
            parent: word(12)?,
            child: pid?,
        }),
        perf::PERF_RECORD_COMM if flags & perf::PERF_RECORD_MISC_COMM_EXEC != 0 => {
            Some(MmapEvent::Executed(pid?))
        }
        perf::PERF_RECORD_EXIT => Some(MmapEvent::ThreadExited(pid?)),
        perf::PERF_RECORD_LOST => Some(MmapEvent::Lost(long(16)?)),
        _ => None,
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// One CPU's buffer: a header page, then `size` bytes of records.
struct Ring {
    event: OwnedFd,
    header: NonNull<perf::perf_event_mmap_page>,
    size: usize,
}

// SAFETY: the mapping belongs to this value alone.
unsafe impl Send for Ring {}

impl Ring {
    fn open(cpu: i32, pages: usize) -> io::Result<Self> {
        let mut attributes = perf::perf_event_attr {
            type_: perf::PERF_TYPE_SOFTWARE,
            size: perf::PERF_ATTR_SIZE_VER5,
            config: perf::PERF_COUNT_SW_DUMMY.into(),
            ..Default::default()
        };
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_task(1);
        attributes.set_watermark(1);
        attributes.wakeup_watermark = 1;
        // SAFETY: the call reads `attributes`, which is at least as large as it says.
        let fd = unsafe {
            perf_event_open_sys::perf_event_open(
                &raw mut attributes,
                -1,
                cpu,
                -1,
                perf::PERF_FLAG_FD_CLOEXEC.into(),
            )
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the call has just made this descriptor.
        let event = unsafe { OwnedFd::from_raw_fd(fd) };
        let (size, access) = (pages * PAGE, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let address = unsafe {
            rustix::mm::mmap(
                std::ptr::null_mut(),
                PAGE + size,
                access,
                MapFlags::SHARED,
                &event,
                0,
            )?
        };
        Ok(Self {
            event,
            header: NonNull::new(address.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            size,
        })
    }

    fn head_and_tail(&self) -> (&AtomicU64, &AtomicU64) {
        let header = self.header.as_ptr();
        // SAFETY: both are aligned fields of the mapping, which the kernel accesses atomically.
        unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*header).data_head),
                AtomicU64::from_ptr(&raw mut (*header).data_tail),
            )
        }
    }

    /// Where the waiting records start, and how many bytes they take.
    fn waiting(&self) -> (usize, usize) {
        let (head, tail) = self.head_and_tail();
        let [head, tail] = [head, tail]
            .map(|end| usize::try_from(end.load(Ordering::Acquire)).unwrap_or_default());
        (tail % self.size, head.wrapping_sub(tail).min(self.size))
    }

    fn take(&mut self) -> Vec<u8> {
        let (start, length) = self.waiting();
        let before_wrap = length.min(self.size - start);
        // SAFETY: both ranges lie within the records, and the kernel leaves the bytes between
        // tail and head alone until the tail moves.
        let part = |at: usize, length| unsafe {
            std::slice::from_raw_parts(self.header.cast::<u8>().as_ptr().add(PAGE + at), length)
        };
        let records = [part(start, before_wrap), part(0, length - before_wrap)].concat();
        self.head_and_tail()
            .1
            .fetch_add(length as u64, Ordering::Release);
        records
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `open` made, and nothing borrows from it any more.
        let _ = unsafe { rustix::mm::munmap(self.header.as_ptr().cast(), PAGE + self.size) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u32, flags: u32, words: &[u32], text: &[u8]) -> Vec<u8> {
        let size = u32::try_from(8 + 4 * words.len() + text.len()).unwrap();
        [
            bytemuck::cast_slice(&[kind, flags | size << 16]),
            bytemuck::cast_slice(words),
            text,
        ]
        .concat()
    }

    #[test]
    fn only_events_of_visible_processes_are_kept() {
        let mapping = |pid, inode| {
            [
                pid, 8, 0x1000, 0, 0x2000, 0, 0x3000, 0, 254, 1, inode, 0, 0, 0, 5, 2,
            ]
        };
        let records = [
            record(perf::PERF_RECORD_MMAP2, 0, &mapping(7, 99), b"/a b.so\0"),
            record(perf::PERF_RECORD_MMAP2, 0, &mapping(7, 0), b"//anon\0\0"),
            record(perf::PERF_RECORD_MMAP2, 0, &mapping(0, 99), b"/out.so\0"),
            record(perf::PERF_RECORD_FORK, 0, &[7, 7, 8, 7, 0, 0], b""),
            record(perf::PERF_RECORD_FORK, 0, &[9, 7, 9, 7, 0, 0], b""),
            record(perf::PERF_RECORD_COMM, 0, &[7, 7], b"renamed\0"),
            record(
                perf::PERF_RECORD_COMM,
                perf::PERF_RECORD_MISC_COMM_EXEC,
                &[9, 9],
                b"program\0",
            ),
            record(perf::PERF_RECORD_EXIT, 0, &[7, 1, 8, 1, 0, 0], b""),
            record(perf::PERF_RECORD_LOST, 0, &[1, 0, 12, 0], b""),
            vec![1, 0, 0, 0, 0, 0, 64, 0],
        ];
        let mapping = Mapping {
            start: 0x1000,
            end: 0x3000,
            offset: 0x3000,
            device: libc::makedev(254, 1),
            inode: 99,
            path: "/a b.so".into(),
        };
        let expected = [
            MmapEvent::Mapped(7, mapping),
            MmapEvent::Forked {
                parent: 7,
                child: 9,
            },
            MmapEvent::Executed(9),
            MmapEvent::ThreadExited(7),
            MmapEvent::Lost(12),
        ];
        assert_eq!(parse(&records.concat()), expected);
    }
}
