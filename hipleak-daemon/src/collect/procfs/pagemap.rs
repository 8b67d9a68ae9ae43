//! Which of a process's pages are resident, by `pagemap` and `kpageflags`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use hipleak_common::PAGE;
use rustix::fs::CWD;

use super::{Host, ProcessDir, read};
use crate::analysis::ledger::Residence;

// The bits of an entry of `pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FRAME: u64 = (1 << 55) - 1;

// The bits of an entry of `kpageflags`.
const SWAP_BACKED: u64 = 1 << 14;
const HEAD: u64 = 1 << 15;
const TAIL: u64 = 1 << 16;

/// The base pages in the largest transparent huge page.
const HUGE: usize = 512;

pub struct PageMap {
    pages: File,
    flags: File,
}

impl PageMap {
    pub fn open(host: &Host, process: &ProcessDir) -> io::Result<Self> {
        Ok(Self {
            pages: read::open(&process.folder, "pagemap")?,
            flags: read::open(CWD, host.0.procfs.join("kpageflags"))?,
        })
    }

    /// Where the page at `address` is. Its size is read only if it is not in the `known` frame.
    pub fn find(&self, address: u64, known: Option<u64>) -> io::Result<Residence> {
        let mut entry = [0_u64];
        (self.pages).read_exact_at(bytemuck::bytes_of_mut(&mut entry), address / PAGE * 8)?;
        let frame = entry[0] & FRAME;
        Ok(match (entry[0] & (PRESENT | SWAPPED), known) {
            (PRESENT, None) => {
                let bytes = self.charged(frame)?;
                bytes.map_or(Residence::Gone, |bytes| Residence::Found { frame, bytes })
            }
            (PRESENT, Some(known)) if known == frame => Residence::Stays,
            (SWAPPED, Some(_)) => Residence::Stays,
            _ => Residence::Gone,
        })
    }

    /// The size of the page around a frame, if it is anonymous or shared memory.
    fn charged(&self, frame: u64) -> io::Result<Option<u64>> {
        let mut one = [0_u64];
        self.flags
            .read_exact_at(bytemuck::bytes_of_mut(&mut one), frame * 8)?;
        if one[0] & (HEAD | TAIL) == 0 {
            return Ok((one[0] & SWAP_BACKED != 0).then_some(PAGE));
        }
        let (mut all, own) = ([0_u64; HUGE], usize::try_from(frame).unwrap_or(0) % HUGE);
        self.flags
            .read_exact_at(bytemuck::cast_slice_mut(&mut all), (frame - own as u64) * 8)?;
        let head = all[..=own].iter().rposition(|flags| flags & HEAD != 0);
        Ok(head
            .filter(|&head| all[head] & SWAP_BACKED != 0)
            .map(|head| {
                let tails = all[head + 1..]
                    .iter()
                    .take_while(|&flags| flags & TAIL != 0);
                (1 + tails.count() as u64) * PAGE
            }))
    }
}

impl ProcessDir {
    /// The ids of its threads.
    pub(crate) fn threads(&self) -> io::Result<impl Iterator<Item = u32>> {
        read::numbered(&self.folder, "task")
    }
}
