//! Samples of the pages that a process brings in. They travel as those of objects do.
//!
//! The handle is the page's address, and the size is zero where it may be a huge page. A sample of
//! no weight says that the `size` bytes there have moved
//! to the address `at`, or are gone if that is zero.

use bytemuck::{Pod, Zeroable};

/// The size of a base page on x86-64.
pub const PAGE: u64 = 4096;
/// The `resource` of a page.
pub const PAGE_RESOURCE: u16 = u16::MAX;
/// The `rule` of a page that a fault brought in.
pub const PAGE_FAULT_RULE: u32 = u32::MAX;
/// The `rule` of a page that `mmap` made room for.
pub const MMAP_RULE: u32 = u32::MAX - 1;
/// How many processes can have their pages sampled at once.
pub const MOST_PAGE_SAMPLED: usize = 64;
/// How many processes can have the bytes that they receive counted at once.
pub const MAX_RECEIVERS: usize = 1024;

/// A process whose pages are being sampled.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PageSampling {
    /// The `serial` to give its samples.
    pub serial: u32,
    /// A factor for their weights, which makes up for a pause before. It is zero during one.
    pub scale: u32,
    /// An estimate of what the sampling has cost it since this was written.
    pub nanoseconds: u64,
}
