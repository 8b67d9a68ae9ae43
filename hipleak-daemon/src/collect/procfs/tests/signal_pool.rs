//! `mem` and `pagemap` are sparse files here, so a process can be huge or swapped out.

use std::fmt::Write;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use super::{GIB, MIB, PID, STATUS, Tree};
use crate::collect::procfs::{Budget, ScanError};

pub const AMPLE: Budget = Budget {
    bytes: GIB,
    time: Duration::from_mins(10),
};
const RESIDENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const RENDER_NODE: &str = "/dev/dri/renderD128";

/// A used slot: 1 is live, 0 freed and -1 a doorbell.
pub fn slot(kind: i64) -> [u8; 128] {
    let mut slot = [0; 128];
    slot[..8].copy_from_slice(&kind.to_ne_bytes());
    slot[80..88].copy_from_slice(&0x71FC_CA6A_3D5D_5276_u64.to_ne_bytes());
    slot
}

struct Image {
    tree: Tree,
    maps: String,
    memory: File,
    pagemap: File,
}

impl Image {
    fn new() -> Self {
        let tree = Tree::new();
        tree.write_own("status", STATUS);
        let [memory, pagemap] = ["mem", "pagemap"].map(|name| {
            let file = File::create(tree.path(format!("proc/{PID}/{name}"))).unwrap();
            file.set_len(64 * GIB).unwrap();
            file
        });
        Self {
            tree,
            maps: String::new(),
            memory,
            pagemap,
        }
    }

    fn map(&mut self, start: u64, size: u64, name: &str) -> Range<u64> {
        let (end, sharing) = (start + size, if name.is_empty() { 'p' } else { 's' });
        writeln!(
            self.maps,
            "{start:x}-{end:x} rw-{sharing} 00000000 00:00 0 {name}"
        )
        .unwrap();
        start..end
    }

    fn mark(&self, range: Range<u64>, entry: u64) {
        let page = rustix::param::page_size() as u64;
        let pages = range.start / page..range.end.div_ceil(page);
        let entries: Vec<_> = pages.clone().flat_map(|_| entry.to_ne_bytes()).collect();
        self.pagemap
            .write_all_at(&entries, pages.start * 8)
            .unwrap();
    }

    /// Issues slots downward from `top`, without making them resident.
    fn issue(&self, top: u64, count: usize, kind: i64) -> Range<u64> {
        let slots = slot(kind).repeat(count);
        let bottom = top - slots.len() as u64;
        self.memory.write_all_at(&slots, bottom).unwrap();
        bottom..top
    }

    /// An anonymous block of its own, with so many live signals.
    fn block(&mut self, start: u64, size: u64, live: usize) -> Range<u64> {
        let block = self.map(start, size, "");
        self.mark(self.issue(block.end, live, 1), RESIDENT);
        block
    }

    fn scan(&self, budget: Budget) -> Result<u64, ScanError> {
        self.tree.write_own("maps", &self.maps);
        Ok(self.tree.process().scan_signal_pool(budget)?.live)
    }
}

#[test]
fn freed_slots_and_doorbells_are_not_signals() {
    let mut image = Image::new();
    let first = image.block(GIB, 2 * MIB, 16_384);
    image.issue(first.end, 300, 0);
    image.issue(first.start + 1280, 4, -1);
    image.block(2 * GIB, 4 * MIB, 1001);
    assert_eq!(image.scan(AMPLE).unwrap(), 16_384 - 304 + 1001);
}

#[test]
fn blocks_are_found_cheaply_within_40_gib_of_other_memory() {
    let mut image = Image::new();
    image.map(GIB, 40 * GIB, "");
    image.mark(GIB..3 * GIB, RESIDENT);
    image.issue(2 * GIB, 16_384, 1);
    // Not where the runtime would align it.
    image.issue(2 * GIB + 9 * MIB, 20_000, 1);
    let budget = Budget {
        bytes: 6 * MIB,
        ..AMPLE
    };
    assert_eq!(image.scan(budget).unwrap(), 36_384);
}

#[test]
fn driver_buffers_are_read_only_where_they_end_in_a_slot() {
    let mut image = Image::new();
    let pool = image.map(GIB, 2 * MIB, RENDER_NODE);
    image.issue(pool.end, 500, 1);
    let video = image.map(2 * GIB, 16 * GIB, RENDER_NODE);
    image.issue(video.end - 2 * MIB, 32, 1);
    for (start, size, name) in [
        (20, 3 * MIB, RENDER_NODE),
        (21, MIB, "/dev/kfd"),
        (22, MIB, "/data"),
    ] {
        let other = image.map(start * GIB, size, name);
        image.mark(image.issue(other.end, 32, 1), RESIDENT);
    }
    let budget = Budget {
        bytes: 256 << 10,
        ..AMPLE
    };
    assert_eq!(image.scan(budget).unwrap(), 500);
}

#[test]
fn a_pool_that_is_partly_swapped_out_gives_no_count() {
    for swapped in [0..MIB, MIB..2 * MIB, 0..2 * MIB] {
        let mut image = Image::new();
        image.block(GIB, 2 * MIB, 16_384);
        image.block(2 * GIB, 4 * MIB, 100);
        let stack = image.map(3 * GIB, 8 * MIB, "");
        image.mark(stack, SWAPPED);
        assert_eq!(image.scan(AMPLE).unwrap(), 16_484);
        image.mark(GIB + swapped.start..GIB + swapped.end, SWAPPED);
        assert!(
            matches!(image.scan(AMPLE), Err(ScanError::Swapped)),
            "{swapped:?}"
        );
    }
}

#[test]
fn every_other_doubt_has_its_reason() {
    let mut image = Image::new();
    image.map(GIB, MIB, "");
    assert!(matches!(image.scan(AMPLE), Err(ScanError::NoPool)));
    image.block(2 * GIB, 2 * MIB, 16_384);
    let (small, brief) = (
        Budget {
            bytes: MIB,
            ..AMPLE
        },
        Budget {
            time: Duration::ZERO,
            ..AMPLE
        },
    );
    assert!(matches!(image.scan(small), Err(ScanError::OverBytes)));
    assert!(matches!(image.scan(brief), Err(ScanError::OverTime)));
    image
        .tree
        .write_own("status", "Name:\tpython\nState:\tZ (zombie)\n");
    assert!(matches!(image.scan(AMPLE), Err(ScanError::Unreadable(_))));
}
