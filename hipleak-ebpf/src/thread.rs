//! The probed calls that a thread is in the middle of.

use bytemuck::Zeroable;
use hipleak_common::{NESTED_CALLS, ReturnSlot, Tally, may_be_trampoline};

use crate::count::Ending;
use crate::maps::{THREADS, borrow, find_or_make, tally, zeroed};

/// What one thread is in the middle of. Only that thread touches it, but for `is_late`.
#[derive(Zeroable)]
pub struct Thread {
    pub calls: [Call; NESTED_CALLS],
    last_probe: u64,
    /// The handle that an inner call has just returned, which its caller may return again.
    pub just_acquired: u64,
    last_attachment: u32,
    pub just_acquired_resource: u8,
    /// For the main thread of a process with no record yet: whether it may hold objects already.
    is_late: bool,
}

/// What a call's entry leaves for its return.
#[derive(Zeroable)]
pub struct Call {
    pub slot: ReturnSlot,
    pub rule: u32,
    pub ending: Ending,
    /// The handle, or where it or the status will be written.
    pub handle: u64,
    /// The size or the array's length, or what `factor` multiplies.
    pub amount: u64,
    /// Where the pitch or the array's length will be written. For a release, the object's size.
    pub factor: u64,
}

static BLANK: Thread = zeroed();

/// `None` if the table is full.
#[inline(always)]
pub fn find_or_add(id: u32) -> Option<&'static mut Thread> {
    let thread = find_or_make(&THREADS, id, &BLANK);
    if thread.is_none() {
        tally(Tally::ThreadTableFull);
    }
    thread
}

#[inline(always)]
pub fn find(id: u32) -> Option<&'static mut Thread> {
    borrow(THREADS.get_ptr_mut(id))
}

/// Remembers that a process may hold objects that its record will lack.
#[inline(always)]
pub fn mark_late(pid: u32) -> Option<()> {
    find_or_add(pid)?.is_late = true;
    Some(())
}

#[inline(always)]
pub fn is_late(pid: u32) -> bool {
    find(pid).is_some_and(|main| main.is_late)
}

impl Thread {
    /// Whether another attachment of the same file has already run for this very call.
    ///
    /// The kernel runs the programs of a probe newest first, so within one call the attachments
    /// fall. This stays true while attachments come and go, which electing one of them would not.
    #[inline(always)]
    pub fn has_seen(&mut self, probe: u64, attachment: u32) -> bool {
        let seen = probe == self.last_probe && attachment < self.last_attachment;
        (self.last_probe, self.last_attachment) = (probe, attachment);
        seen
    }

    /// Whether a probed function has jumped here, so that this is still the same call.
    #[inline(always)]
    pub fn is_tail_call(&self, sp: u64, return_address: u64) -> bool {
        may_be_trampoline(return_address) && self.has_call_at(sp)
    }

    #[inline(always)]
    pub fn has_call_at(&self, sp: u64) -> bool {
        self.calls.iter().any(|call| call.slot.at == sp)
    }

    /// Finds room for a call. Calls at or below it on the stack ended without a return probe.
    #[inline(always)]
    pub fn begin(&mut self, sp: u64) -> Option<&mut Call> {
        let mut free = NESTED_CALLS - 1;
        for (index, call) in self.calls.iter_mut().enumerate() {
            if call.slot.at <= sp {
                call.slot.at = 0;
                free = index;
            }
        }
        self.just_acquired = 0;
        self.calls.get_mut(free)
    }
}
