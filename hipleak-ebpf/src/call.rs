//! Follows a call from its entry to its return, and reads what its rule asks for.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::{bpf_get_attach_cookie, bpf_probe_read_user};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use bytemuck::Zeroable;
use core::ptr::read_volatile;
use hipleak_common::{
    Action, Cookie, NESTED_CALLS, Place, ProcessRecord, ReturnSlot, Rule, Size, Success, Tally,
    may_be_trampoline,
};

use crate::count::{self, Ending};
use crate::maps::{RULES, THREADS, find_or_make, tally, zeroed};
use crate::{atomic, process, sample};

/// Stands for the rule of a call that does not count.
const IGNORED: u32 = u32::MAX;

/// What one thread is in the middle of. Only that thread touches it.
#[derive(Zeroable)]
pub struct Thread {
    pub calls: [Call; NESTED_CALLS],
    last_probe: u64,
    last_attachment: u32,
    /// The handle that an inner call has just returned, which its caller may return again.
    just_acquired: u64,
    just_acquired_resource: u8,
}

/// What a call's entry leaves for its return.
#[derive(Zeroable)]
pub struct Call {
    pub slot: ReturnSlot,
    rule: u32,
    ending: Ending,
    /// The handle, or where it will be written.
    handle: u64,
    /// The size or the array's length, or what `factor` multiplies.
    amount: u64,
    /// Where the pitch or the array's length will be written.
    factor: u64,
}

static BLANK: Thread = zeroed();

#[inline(always)]
pub fn enter(context: &ProbeContext) -> Option<()> {
    // SAFETY: the helper takes the program's own context.
    let cookie = Cookie::unpack(unsafe { bpf_get_attach_cookie(context.as_ptr()) });
    let rule = RULES.get(cookie.rule)?;
    let process = process::current(context)?;
    let registers = Registers::read(context.regs);
    let mut thread = find_or_make(&THREADS, process::ids().1, &BLANK);
    if let Some(thread) = &mut thread
        && thread.has_seen(registers.ip, cookie.attachment)
    {
        return None;
    }
    atomic::add(
        &mut process.counters.get_mut(usize::from(rule.resource))?.cost,
        cookie.cost.into(),
    );

    let return_address = read_user(registers.sp).unwrap_or(0);
    let handle = registers.argument(rule.handle_arg);
    let is_own =
        cookie.is_own_call(registers.ip, return_address) && follows_direct_call(return_address);
    let counts = !is_own && concerns_an_object(rule, handle);
    let Some(thread) = thread else {
        tally(Tally::ThreadTableFull);
        process.guessed = 1;
        return counts.then(|| count_on_entry(process, rule, handle, &registers))?;
    };
    if thread.is_tail_call(registers.sp, return_address) {
        return None;
    }
    if !cookie.probes_return {
        if rule.success != Success::Assumed {
            process.guessed = 1;
        }
        return counts.then(|| count_on_entry(process, rule, handle, &registers))?;
    }

    thread.just_acquired = 0;
    let call = thread.begin(registers.sp)?;
    call.slot = ReturnSlot {
        at: registers.sp,
        address: return_address,
    };
    call.rule = if counts { cookie.rule } else { IGNORED };
    call.handle = handle;
    if rule.action == Action::Release && counts {
        // The handle can go to another thread before this call returns, so let go of it now.
        count::begin_release(process, rule, handle, &mut call.ending);
    }
    (call.amount, call.factor) = match (rule.handle, rule.size) {
        (Place::OutArray, _) => (
            registers.argument(rule.handle_arg - 1),
            registers.argument(rule.handle_arg + 1),
        ),
        (_, Size::Unknown) => (0, 0),
        (_, Size::Argument) => (registers.argument(rule.size_arg), 0),
        (_, Size::Pitched) => (
            registers.argument(rule.size_arg + 2),
            registers.argument(rule.size_arg),
        ),
        (_, Size::Extent) => (
            registers.argument(rule.size_arg) * registers.argument(rule.size_arg + 1),
            handle + 8,
        ),
    };
    Some(())
}

#[inline(always)]
pub fn leave(context: &RetProbeContext) -> Option<()> {
    // SAFETY: the context is the thread's registers.
    let (result, sp) = unsafe {
        (
            read_volatile(&(*context.regs).rax),
            read_volatile(&(*context.regs).rsp),
        )
    };
    let thread = crate::maps::borrow(THREADS.get_ptr_mut(process::ids().1))?;
    let index = thread
        .calls
        .iter()
        .position(|call| call.slot.at == sp - 8)?;
    let call = thread.calls.get_mut(index)?;
    // A second attachment, or the caller of a tail jump, finds nothing left to count.
    call.slot.at = 0;
    let rule_index = call.rule;
    let rule = RULES.get(rule_index)?;
    let process = process::existing()?;
    let succeeded = if rule.success == Success::NonNull {
        result != 0
    } else {
        result as u32 == 0
    };

    if rule.action == Action::Release {
        return count::finish_release(process, rule, call.handle, &call.ending, succeeded);
    }
    if !succeeded {
        return is_out_of_memory(rule, result, call.handle)
            .then(|| count::refused(process, rule))?;
    }
    if !matches!(rule.action, Action::Acquire | Action::Retain) {
        return count::open_or_close(process, rule, call.handle);
    }
    let handle = match rule.handle {
        Place::Returned => Some(result),
        Place::Out | Place::OutArray => read_user(call.handle),
        Place::Argument | Place::Nowhere => Some(call.handle),
    };
    let Some(handle) = handle else {
        tally(Tally::UnreadableHandle);
        return count::acquire_unseen(process, rule, 1);
    };
    if handle == 0 {
        return None;
    }
    if rule.action == Action::Retain {
        return count::retain(process, rule, handle);
    }

    let factor = read_user(call.factor);
    let (size, length) = if rule.handle == Place::OutArray {
        let capacity = call.amount as u32;
        (
            0,
            factor
                .map_or(capacity, |written| written as u32)
                .min(capacity),
        )
    } else {
        (call.amount.wrapping_mul(factor.unwrap_or(1)), 1)
    };
    let array = call.handle;
    if length == 0
        || (thread.just_acquired, thread.just_acquired_resource) == (handle, rule.resource)
    {
        return None;
    }
    (thread.just_acquired, thread.just_acquired_resource) = (handle, rule.resource);
    count::acquire(process, rule, handle, size);
    sample::acquired(
        context,
        process,
        thread,
        rule_index,
        rule.resource,
        handle,
        size,
    );
    (length > 1).then(|| count::acquire_array(process, rule, array + 8, length - 1))?
}

/// Whether a call that has failed was an acquire, and lacked memory.
#[inline(always)]
fn is_out_of_memory(rule: &Rule, result: u64, handle_argument: u64) -> bool {
    let status = match rule.handle {
        Place::Returned => read_user(handle_argument).unwrap_or(0),
        _ => result,
    };
    let [lowest, highest] = rule.out_of_memory.map(i32::from);
    rule.action == Action::Acquire && (lowest..=highest).contains(&(status as i32))
}

/// The library calls its own functions directly. After an indirect call, a callback of the
/// program's has jumped here.
#[inline(always)]
fn follows_direct_call(return_address: u64) -> bool {
    const CALL: u8 = 0xe8;
    read_user(return_address - 8)
        .is_none_or(|code| (code >> 24) as u8 == CALL && matches!(code >> 56, 0 | 0xff))
}

/// Null frees nothing, and a null out-argument asks for no object.
#[inline(always)]
fn concerns_an_object(rule: &Rule, handle_argument: u64) -> bool {
    handle_argument != 0
        || matches!(rule.handle, Place::Returned | Place::Nowhere)
        || matches!(rule.action, Action::Open | Action::Close)
}

/// Counts a call whose return will not be seen, as if it succeeds.
#[inline(always)]
fn count_on_entry(
    process: &mut ProcessRecord,
    rule: &Rule,
    handle: u64,
    registers: &Registers,
) -> Option<()> {
    match rule.action {
        Action::Release => {
            let mut ending = Ending::zeroed();
            count::begin_release(process, rule, handle, &mut ending);
            count::finish_release(process, rule, handle, &ending, true)
        }
        Action::Retain if rule.handle == Place::Argument => count::retain(process, rule, handle),
        Action::Acquire
            if rule.size == Size::Argument && registers.argument(rule.size_arg) == 0 =>
        {
            None
        }
        Action::Acquire | Action::Retain => count::acquire_unseen(process, rule, 1),
        Action::Open | Action::Close | Action::Reset => count::open_or_close(process, rule, handle),
    }
}

impl Thread {
    /// Whether another attachment of the same file has already run for this very call.
    ///
    /// The kernel runs the programs of a probe newest first, so within one call the attachments
    /// fall. This stays true while attachments come and go, which electing one of them would not.
    #[inline(always)]
    fn has_seen(&mut self, probe: u64, attachment: u32) -> bool {
        let seen = probe == self.last_probe && attachment < self.last_attachment;
        (self.last_probe, self.last_attachment) = (probe, attachment);
        seen
    }

    /// Whether a probed function has jumped here, so that this is still the same call.
    #[inline(always)]
    fn is_tail_call(&self, sp: u64, return_address: u64) -> bool {
        may_be_trampoline(return_address) && self.calls.iter().any(|call| call.slot.at == sp)
    }

    /// Finds room for a call. Calls at or below it on the stack ended without a return probe.
    #[inline(always)]
    fn begin(&mut self, sp: u64) -> Option<&mut Call> {
        let mut free = NESTED_CALLS - 1;
        for (index, call) in self.calls.iter_mut().enumerate() {
            if call.slot.at <= sp {
                call.slot.at = 0;
                free = index;
            }
        }
        self.calls.get_mut(free)
    }
}

/// The registers at a function's entry, by the System V ABI for x86-64.
struct Registers {
    arguments: [u64; 6],
    sp: u64,
    ip: u64,
}

impl Registers {
    #[inline(always)]
    fn read(context: *const pt_regs) -> Self {
        // SAFETY: the context is the thread's registers. The reads are volatile because the
        // verifier allows only fixed offsets into it, and LLVM would compute them.
        unsafe {
            let r = &*context;
            let at = |register: &u64| read_volatile(register);
            Self {
                arguments: [
                    at(&r.rdi),
                    at(&r.rsi),
                    at(&r.rdx),
                    at(&r.rcx),
                    at(&r.r8),
                    at(&r.r9),
                ],
                sp: at(&r.rsp),
                ip: at(&r.rip),
            }
        }
    }

    /// Counts from 1. Argument 0, which stands for none, is zero.
    #[inline(always)]
    fn argument(&self, number: u8) -> u64 {
        let index = core::hint::black_box(u64::from(number).wrapping_sub(1));
        match self.arguments.get(index as usize) {
            Some(&value) => value,
            None if number == 0 => 0,
            None => read_user(self.sp + 8 * (index - 5)).unwrap_or(0),
        }
    }
}

#[inline(always)]
pub fn read_user(address: u64) -> Option<u64> {
    if address == 0 {
        return None;
    }
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_user(address as *const u64).ok() }
}
