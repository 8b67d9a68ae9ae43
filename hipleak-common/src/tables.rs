//! The keys and values of the kernel's tables.

use bytemuck::{Pod, Zeroable};

/// How many resources a process has counters for.
pub const RESOURCES: usize = 34;

/// Everything that the kernel counts for one process, from its first call to its exit or exec.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ProcessRecord {
    /// Never reused, unlike a pid. Zero only while the record is being made.
    pub serial: u32,
    /// The process's id in the daemon's PID namespace.
    pub pid: u32,
    /// Not zero if the handle table may have entries of this process.
    pub has_handles: u32,
    /// Not zero if some call that can fail was counted on entry.
    pub guessed: u32,
    /// Open calls not yet undone, for each runtime that counts them.
    pub opens: [Opens; 2],
    /// One per resource.
    pub counters: [Counter; RESOURCES],
}

/// How a process with a [`ProcessRecord`] ended.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ExitRecord {
    /// The process's id in the daemon's PID namespace.
    pub pid: u32,
    /// What `wait` tells its parent.
    pub status: i32,
    /// The last [`Counter::failed`] of each resource.
    pub failed: [u32; RESOURCES],
}

/// Open calls not yet undone.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Opens {
    /// The sum of `by_device`.
    pub total: i32,
    /// Per device; a runtime that is opened as a whole uses the first.
    pub by_device: [i32; 16],
}

/// The counts of one resource in one process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Counter {
    /// Objects made.
    pub acquired: u64,
    /// Objects ended. A tabled resource leaves out those that it never saw made.
    pub released: u64,
    /// References taken minus references dropped since the last bulk release, known or not.
    pub balance: i64,
    /// The size of the objects in the handle table.
    pub bytes: i64,
    /// What the probes have cost the process, in the cookie's unit.
    pub cost: u64,
    /// Acquires that the runtime refused for lack of memory.
    pub failed: u64,
    /// References to objects that the handle table does not hold because it was full.
    pub spilled: i32,
    /// How many bulk releases there have been.
    pub epoch: u32,
    /// Releases that did not fit the ring buffer.
    pub lost_releases: u32,
    /// The state of the sampler.
    pub pace: Pace,
}

/// What the sampler remembers in order to keep its rate.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Pace {
    /// The current window, of about a second.
    pub window: u32,
    /// Acquires in this window.
    pub seen: u32,
    /// Acquires in the window before.
    pub seen_before: u32,
    /// Samples wanted in this window.
    pub wanted: u32,
    /// The balance that counts as no growth.
    pub peak: i32,
}

/// Names one object in the handle table.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct HandleKey {
    /// The handle.
    pub handle: u64,
    /// The process's [`ProcessRecord::serial`].
    pub serial: u32,
    /// The first of the resources that share these handles.
    pub resource: u16,
    /// The low bits of that resource's [`Counter::epoch`], so that a bulk release orphans its keys.
    pub epoch: u16,
}

/// Indexes of the host-wide tallies.
#[repr(u32)]
#[derive(Clone, Copy, Debug)]
pub enum Tally {
    /// The last [`ProcessRecord::serial`] given out.
    Serial,
    /// Exits and bulk releases that left entries in the handle table.
    Orphanings,
    /// Events that did not fit the ring buffer.
    RingFull,
    /// Samples sent without their stack, to leave room for releases.
    StackSkipped,
    /// Objects that did not fit the handle table.
    HandleTableFull,
    /// Calls whose process did not fit the process table.
    ProcessTableFull,
    /// Calls whose thread did not fit the thread table.
    ThreadTableFull,
    /// Handles that could not be read.
    UnreadableHandle,
}

impl Tally {
    /// How many there are.
    pub const COUNT: usize = Self::UnreadableHandle as usize + 1;
}
