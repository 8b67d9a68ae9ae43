//! Follows the kernel log and counts each GPU fault once.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::mem;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rustix::fs::CWD;

use super::read;
use crate::collect::gpu::fault::{Message, Record, parse_record};
use crate::model::Fault;

/// `/dev/kmsg` gives one record per read, and refuses a buffer that is too small for it.
const MAX_RECORD: usize = 8192;
/// Twice the kernel's usual log buffer. The rest of a flood waits for the next poll.
const MAX_BYTES_PER_POLL: usize = 512 << 10;
/// How long after its interrupt an uncorrectable error may be counted by the driver.
const ERROR_COUNT_DELAY_MICROS: u64 = 60_000_000;
/// A hang is told of in several lines, which come within this time of the first.
const HANG_MICROS: u64 = 1_000_000;

/// Faults of one kind and process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FaultEvent {
    /// The kind.
    pub fault: Fault,
    /// The process that the log names, in the host's PID namespace.
    pub pid: Option<u32>,
    /// How many.
    pub count: u64,
}

/// A reader of the kernel log that never blocks.
#[derive(Debug)]
pub struct KernelLog {
    file: File,
    /// The start of a line. Only a file or FIFO can end a read within one.
    partial: Vec<u8>,
    tally: Tally,
}

impl KernelLog {
    /// Follows `/dev/kmsg` from its end, or a file or FIFO in that format from its start.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = read::open(CWD, path)?;
        let kind = file.metadata()?.file_type();
        if kind.is_dir() {
            return Err(io::ErrorKind::IsADirectory.into());
        } else if kind.is_char_device() {
            file.seek(SeekFrom::End(0))?;
        }
        Ok(Self {
            file,
            partial: Vec::new(),
            tally: Tally::default(),
        })
    }

    /// The faults since the last call. One whose process may yet be named waits for one more call.
    pub fn poll(&mut self) -> Vec<FaultEvent> {
        let (mut buffer, mut bytes) = ([0; MAX_RECORD], 0);
        while bytes < MAX_BYTES_PER_POLL {
            match self.file.read(&mut buffer) {
                Ok(length @ 1..) => {
                    bytes += length;
                    self.take_in(&buffer[..length]);
                }
                // Records were overwritten unread, so the next process line may be another fault's.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    log::warn!("the kernel log overflowed; GPU faults may have been missed");
                    bytes += MAX_BYTES_PER_POLL / 4;
                    self.tally.give_up_on(|_| true);
                }
                Ok(0) | Err(_) => break,
            }
        }
        self.tally.drain()
    }

    fn take_in(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let room = MAX_RECORD - self.partial.len();
            self.partial.extend(piece.iter().take(room));
            if piece.ends_with(b"\n") {
                // Lines that start with a space carry the record's key-value pairs.
                if let Some(record) =
                    parse_record(&self.partial).filter(|_| self.partial[0] != b' ')
                {
                    self.tally.add(record);
                }
                self.partial.clear();
            }
        }
    }
}

/// A fault that waits for the line with its process.
#[derive(Debug)]
struct Open {
    fault: Fault,
    from_last_poll: bool,
}

#[derive(Debug, Default)]
struct Tally {
    counts: BTreeMap<(Fault, Option<u32>), u64>,
    /// By device, since the lines of several GPUs interleave.
    open: BTreeMap<Vec<u8>, Open>,
    fatal_error_at: Option<u64>,
    /// The device and time of the latest hang that named no process.
    hang: Option<(Vec<u8>, u64)>,
}

impl Tally {
    fn add(
        &mut self,
        Record {
            at,
            device,
            message,
        }: Record,
    ) {
        match message {
            Message::Opening(fault) => {
                self.close(device, None);
                let open = Open {
                    fault,
                    from_last_poll: false,
                };
                self.open.insert(device.to_vec(), open);
            }
            Message::Process(pid) => self.close(device, pid),
            Message::Whole(Fault::RingTimeout, None) => {
                let is_known = (self.hang.as_ref()).is_some_and(|(known, then)| {
                    known == device && at.abs_diff(*then) < HANG_MICROS
                });
                if !is_known {
                    self.hang = Some((device.to_vec(), at));
                    self.count(Fault::RingTimeout, None, 1);
                }
            }
            Message::Whole(fault, pid) => self.count(fault, pid, 1),
            Message::FatalError => {
                self.fatal_error_at = Some(at);
                self.count(Fault::UncorrectableEcc, None, 1);
            }
            Message::ErrorCount(count) => {
                let known = (self.fatal_error_at.take())
                    .is_some_and(|then| at.abs_diff(then) < ERROR_COUNT_DELAY_MICROS);
                self.count(
                    Fault::UncorrectableEcc,
                    None,
                    count.saturating_sub(known.into()),
                );
            }
        }
    }

    fn count(&mut self, fault: Fault, pid: Option<u32>, count: u64) {
        let sum = self.counts.entry((fault, pid)).or_default();
        *sum = sum.saturating_add(count);
    }

    fn close(&mut self, device: &[u8], pid: Option<u32>) {
        if let Some(open) = self.open.remove(device) {
            self.count(open.fault, pid, 1);
        }
    }

    fn give_up_on(&mut self, overdue: impl Fn(&Open) -> bool) {
        let closed: Vec<_> = self.open.extract_if(.., |_, open| overdue(open)).collect();
        for (_, open) in closed {
            self.count(open.fault, None, 1);
        }
    }

    fn drain(&mut self) -> Vec<FaultEvent> {
        self.give_up_on(|open| open.from_last_poll);
        for open in self.open.values_mut() {
            open.from_last_poll = true;
        }
        (mem::take(&mut self.counts).into_iter())
            .filter(|&(_, count)| count > 0)
            .map(|((fault, pid), count)| FaultEvent { fault, pid, count })
            .collect()
    }
}
