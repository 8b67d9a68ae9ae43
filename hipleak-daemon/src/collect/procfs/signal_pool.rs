//! Counts a process's live HSA signals by reading ROCr's pool, without stopping the process.
//!
//! The pool is a few blocks of 128-byte slots, each twice the size of the one before. Slots are
//! issued from the top of a block downward and keep a magic number even when freed. So the last
//! slot of a page tells whether the page is part of the pool, and a few samples find every block.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use super::maps::{Region, parse_region};
use super::{ProcessDir, read};

const SLOT: usize = 128;
const MAGIC: [u8; 8] = 0x71FC_CA6A_3D5D_5276_u64.to_ne_bytes();
const MAGIC_AT: usize = 80;
/// The first field of a live signal. It is 0 in a freed slot and negative in a queue's doorbell.
const KIND_USER: [u8; 8] = 1_u64.to_ne_bytes();

/// Blocks are aligned to their size up to this, so samples this far apart meet every larger one.
const MAX_STRIDE: u64 = 2 << 20;
const SAMPLES_PER_MAPPING: u64 = 64;
/// A read holds the process's mapping lock, so each is kept short.
const PAGES_PER_READ: u64 = 16;

/// What one scan may cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// Bytes read from the process. A pool takes 128 for each signal at its peak.
    pub bytes: u64,
    /// Time.
    pub time: Duration,
}

/// A scan that can be trusted. The process runs meanwhile, so it is no snapshot of one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolScan {
    /// Live signals, with the few dozen that the runtime makes for itself.
    pub live: u64,
}

/// Why a scan cannot be trusted.
#[derive(Debug, thiserror::Error)]
pub enum ScanError {
    /// The pool is too large.
    #[error("the signal pool is larger than the scan may read")]
    OverBytes,
    /// The scan was too slow.
    #[error("the scan of the signal pool ran out of time")]
    OverTime,
    /// The process ended, or may not be read.
    #[error("the process's memory cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    /// Reading on would change what is resident.
    #[error("part of the signal pool may be swapped out, and reading it would swap it in")]
    Swapped,
    /// The runtime is not initialised, or lays its pool out in another way.
    #[error("no signal pool was found")]
    NoPool,
}

/// Counts the live signals among whole slots.
pub fn count_live(slots: &[u8]) -> u64 {
    let live = |slot: &&[u8]| slot.starts_with(&KIND_USER) && is_used(slot);
    slots.chunks_exact(SLOT).filter(live).count() as u64
}

fn is_used(slot: &[u8]) -> bool {
    slot[MAGIC_AT..].starts_with(&MAGIC)
}

impl ProcessDir {
    /// Counts its live HSA signals. This can take as long as the budget, so use a worker thread.
    pub fn scan_signal_pool(&self, budget: Budget) -> Result<PoolScan, ScanError> {
        let mut scan = Scan {
            memory: read::open(&self.folder, "mem")?,
            pagemap: read::open(&self.folder, "pagemap")?,
            page: rustix::param::page_size() as u64,
            budget,
            started: Instant::now(),
            buffer: Vec::new(),
            live: 0,
            blocks: Vec::new(),
            hidden_sizes: 0,
        };
        let (mut outcome, mut done) = (Ok(()), 0);
        read::each_line(read::open(&self.folder, "maps")?, |line| {
            if let (Ok(()), Some(region)) = (&outcome, parse_region(line))
                && region.end > done
            {
                // A mapping that grows while the list is read can be listed twice.
                let start = region.start.max(done);
                outcome = scan.search(&Region { start, ..region });
                done = region.end;
            }
        })?;
        outcome?;
        // The list of an ended process just stops, so make sure that it was whole.
        self.memory()?;
        scan.finish()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Backing {
    /// Ordinary memory, of which only resident pages may be read.
    Anonymous,
    /// A buffer of the GPU driver. It may be video memory, and `pagemap` knows nothing of it.
    Driver,
}

#[derive(Clone, Copy, PartialEq)]
enum Page {
    Resident,
    Swapped,
    Untouched,
}

/// A mapping that holds part of the pool.
struct Block {
    size: u64,
    full: bool,
}

struct Scan {
    memory: File,
    pagemap: File,
    page: u64,
    budget: Budget,
    started: Instant,
    buffer: Vec<u8>,
    live: u64,
    blocks: Vec<Block>,
    /// The sizes of mappings that could be blocks but were not read: powers of two, one bit each.
    hidden_sizes: u64,
}

impl Scan {
    fn search(&mut self, region: &Region) -> Result<(), ScanError> {
        let size = region.end - region.start;
        let aligned = (region.start | region.end).is_multiple_of(self.page);
        let backing = match region.name {
            _ if !aligned || !region.permissions.starts_with(b"rw") => return Ok(()),
            name if name.starts_with(b"/dev/dri/renderD") && size.is_power_of_two() => {
                Backing::Driver
            }
            name if name.starts_with(b"[anon") => Backing::Anonymous,
            b"" | b"/dev/zero (deleted)" => Backing::Anonymous,
            _ => return Ok(()),
        };
        // Anonymous neighbours merge into one mapping, so a block may lie anywhere within.
        let stride = (size / SAMPLES_PER_MAPPING)
            .next_power_of_two()
            .clamp(self.page, MAX_STRIDE);
        let mut top = region.end;
        while top > region.start {
            match self.ends_in_slot(backing, top)? {
                Some(true) => top = self.count_block(backing, region, top)?,
                None if top == region.end && size.is_power_of_two() => self.hidden_sizes |= size,
                _ => {}
            }
            if backing == Backing::Driver {
                break;
            }
            top = top.saturating_sub(1) / stride * stride;
        }
        Ok(())
    }

    /// Whether the page below `end` ends in a used slot; none if that cannot be told.
    fn ends_in_slot(&mut self, backing: Backing, end: u64) -> Result<Option<bool>, ScanError> {
        match self.pages(backing, end - self.page..end)?[0] {
            Page::Untouched => return Ok(Some(false)),
            Page::Swapped => return Ok(None),
            Page::Resident => self.spend(MAGIC.len() as u64)?,
        }
        let mut magic = [0; MAGIC.len()];
        let read = (self.memory).read_exact_at(&mut magic, end - (SLOT - MAGIC_AT) as u64);
        Ok(read.ok().map(|()| magic == MAGIC))
    }

    /// Counts the run of used pages around the one below `found`, and gives its lowest address.
    fn count_block(
        &mut self,
        backing: Backing,
        region: &Region,
        found: u64,
    ) -> Result<u64, ScanError> {
        let mut top = found;
        while top < region.end
            && (self.ends_in_slot(backing, top + self.page)?).ok_or(ScanError::Swapped)?
        {
            top += self.page;
        }
        while top > region.start {
            let bottom = top
                .saturating_sub(PAGES_PER_READ * self.page)
                .max(region.start);
            top = self.count_pages(backing, bottom..top)?;
            if top > bottom {
                break;
            }
        }
        let (size, full) = (region.end - region.start, top == region.start);
        self.blocks.push(Block { size, full });
        Ok(top.min(found))
    }

    /// Counts downward until a page is not part of the pool, and gives the address reached.
    fn count_pages(&mut self, backing: Backing, range: Range<u64>) -> Result<u64, ScanError> {
        let pages = self.pages(backing, range.clone())?;
        let resident = (pages.iter().rev())
            .take_while(|&&page| page == Page::Resident)
            .count();
        let page_size = rustix::param::page_size();
        self.spend((resident * page_size) as u64)?;
        self.buffer.resize(resident * page_size, 0);
        let start = range.end - self.buffer.len() as u64;
        self.memory.read_exact_at(&mut self.buffer, start)?;
        let mut reached = range.end;
        for page in self.buffer.rchunks_exact(page_size) {
            if !is_used(&page[page_size - SLOT..]) {
                return Ok(reached);
            }
            self.live += count_live(page);
            reached -= self.page;
        }
        match pages.iter().rev().nth(resident) {
            Some(Page::Swapped) => Err(ScanError::Swapped),
            _ => Ok(reached),
        }
    }

    fn pages(&mut self, backing: Backing, range: Range<u64>) -> Result<Vec<Page>, ScanError> {
        let numbers = range.start / self.page..range.end / self.page;
        if backing == Backing::Driver {
            return Ok(numbers.map(|_| Page::Resident).collect());
        }
        let mut entries: Vec<_> = numbers.clone().map(|_| 0_u64).collect();
        self.spend(size_of_val(&entries[..]) as u64)?;
        (self.pagemap).read_exact_at(bytemuck::cast_slice_mut(&mut entries), numbers.start * 8)?;
        let state = |entry: u64| match entry >> 62 {
            0 => Page::Untouched,
            1 => Page::Swapped,
            _ => Page::Resident,
        };
        Ok(entries.into_iter().map(state).collect())
    }

    fn spend(&mut self, bytes: u64) -> Result<(), ScanError> {
        self.budget.bytes = (self.budget.bytes.checked_sub(bytes)).ok_or(ScanError::OverBytes)?;
        if self.started.elapsed() >= self.budget.time {
            return Err(ScanError::OverTime);
        }
        Ok(())
    }

    fn finish(self) -> Result<PoolScan, ScanError> {
        // Much else is swapped out too. It matters only where the doubling has a gap of its size.
        let is_missing = |size: u64| {
            size & self.hidden_sizes != 0 && self.blocks.iter().all(|block| block.size != size)
        };
        let has_gap = (self.blocks.iter())
            .filter(|block| block.size.is_power_of_two())
            .any(|block| {
                is_missing(block.size >> 1) || (block.full && is_missing(block.size << 1))
            });
        if self.blocks.is_empty() {
            Err(ScanError::NoPool)
        } else if has_gap {
            Err(ScanError::Swapped)
        } else {
            Ok(PoolScan { live: self.live })
        }
    }
}
