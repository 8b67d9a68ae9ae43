//! What travels through the ring buffer. An event's length tells its type.

use bytemuck::{Pod, Zeroable};

use crate::PythonStack;

/// How much of a stack is copied. From a signal's creation up to `main` takes 2.6 KB on HIP 7.2.
pub const STACK_BYTES: usize = 6144;

/// How many probed calls may be in progress on one thread.
pub const NESTED_CALLS: usize = 4;

/// An object. On its own, this event says that the object is being released.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Object {
    /// Its handle.
    pub handle: u64,
    /// Its process's serial.
    pub serial: u32,
    /// Its resource.
    pub resource: u16,
    /// The low bits of that resource's count of bulk releases.
    pub epoch: u16,
}

/// A sampled acquire.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Sample {
    /// What was acquired.
    pub object: Object,
    /// When, in nanoseconds of `CLOCK_MONOTONIC`.
    pub at: u64,
    /// Its size in bytes, or zero.
    pub size: u64,
    /// How many acquires it stands for.
    pub weight: u32,
    /// The process's id in the daemon's PID namespace.
    pub pid: u32,
}

/// A sampled acquire with the caller's stack, as it is when the call returns.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct StackSample {
    /// The acquire.
    pub sample: Sample,
    /// The rule of the call.
    pub rule: u32,
    /// Unused.
    pub padding: u32,
    /// The calls around this one, whose return addresses their return probes have replaced.
    pub outer: [ReturnSlot; NESTED_CALLS],
    /// The caller's stack.
    pub stack: ThreadStack,
}

/// What a thread is in the middle of.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ThreadStack {
    /// The instruction pointer.
    pub ip: u64,
    /// The stack pointer.
    pub sp: u64,
    /// The frame pointer.
    pub bp: u64,
    /// How many of `bytes` could be read.
    pub length: u64,
    /// The stack from `sp` up.
    pub bytes: [u8; STACK_BYTES],
    /// Its Python frames, if it has any.
    pub python: PythonStack,
}

/// Where a call's return address is kept.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ReturnSlot {
    /// The address of the slot; zero for no call.
    pub at: u64,
    /// The true return address.
    pub address: u64,
}

/// Whether a return address may be the kernel's trampoline, which begins a page.
#[inline]
pub const fn may_be_trampoline(address: u64) -> bool {
    address.is_multiple_of(4096)
}
