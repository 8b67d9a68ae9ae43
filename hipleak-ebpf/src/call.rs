//! Follows a call from its entry to its return, and does what its rule says.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::{bpf_get_attach_cookie, bpf_get_func_ip};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use bytemuck::Zeroable;
use core::ptr::read_volatile;
use hipleak_common::{
    Action, Cookie, Place, ProcessRecord, ReturnSlot, Rule, Size, Success, Tally,
};

use crate::arguments::{Arguments, read_user};
use crate::count::{self, Ending};
use crate::maps::{RULES, tally};
use crate::thread::{self, Thread};
use crate::{atomic, process, sample};

/// Stands for the rule of a call that does not count.
const IGNORED: u32 = u32::MAX;

/// Whether the thread stands at the probe, rather than at a return address.
#[inline(always)]
pub fn is_entry(context: &ProbeContext) -> bool {
    // SAFETY: the helper takes the program's own context, which is the thread's registers.
    unsafe { bpf_get_func_ip(context.as_ptr()) == read_volatile(&(*context.regs).rip) }
}

/// Returns `Some` if the call's return is needed. Unless the kernel lets the probe `choose`, the
/// return is probed whenever the cookie says so.
#[inline(always)]
pub fn enter(context: &ProbeContext, choose: bool) -> Option<()> {
    // SAFETY: the helper takes the program's own context.
    let cookie = Cookie::unpack(unsafe { bpf_get_attach_cookie(context.as_ptr()) });
    let rule = RULES.get(cookie.rule)?;
    let process = process::current(context)?;
    let arguments = Arguments::read(context.regs);
    let mut thread = thread::find_or_add(process::ids().1);
    if let Some(thread) = &mut thread
        && thread.has_seen(arguments.ip, cookie.attachment)
    {
        // The other attachment may be gone by the time of the return.
        return (cookie.probes_return && thread.has_call_at(arguments.sp)).then_some(());
    }
    atomic::add(
        &mut count::counter(process, rule.resource)?.cost,
        cookie.cost.into(),
    );

    let return_address = read_user(arguments.sp).unwrap_or(0);
    if let Some(thread) = &thread
        && thread.is_tail_call(arguments.sp, return_address)
    {
        return None;
    }
    // A callback in argument 4 does the freeing itself.
    if rule.frees != 0 && arguments.get(4) == 0 {
        let (length, array) = (arguments.get(2) as u32, arguments.get(3));
        count::release_array(process, rule.frees, array, length);
    }
    let handle = arguments.handle(rule);
    let is_own =
        cookie.is_own_call(arguments.ip, return_address) && follows_direct_call(return_address);
    let counts = !is_own && concerns_an_object(rule, handle);
    let thread = match thread {
        Some(thread) if cookie.probes_return => thread,
        thread => {
            if thread.is_none() || rule.success != Success::Assumed {
                process.guessed = 1;
            }
            if counts {
                let thread = thread.as_deref();
                count_on_entry(process, thread, cookie.rule, rule, handle, &arguments);
            }
            return None;
        }
    };

    let call = thread.begin(arguments.sp)?;
    if choose && !counts {
        return None;
    }
    call.slot = ReturnSlot {
        at: arguments.sp,
        address: return_address,
    };
    call.rule = if counts { cookie.rule } else { IGNORED };
    call.handle = handle;
    (call.amount, call.factor) = arguments.amount(rule, handle);
    if rule.action == Action::Release && counts {
        // The handle can go to another thread before this call returns, so let go of it now.
        count::begin_release(process, rule, handle, (&mut call.ending, &mut call.factor));
    }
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
    let thread = thread::find(process::ids().1)?;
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
        let (start, ending) = (call.handle, (&call.ending, call.factor));
        if !succeeded {
            return count::cancel_release(process, rule, start, ending);
        }
        count::finish_release(process, rule, ending);
        let (next, end) = (start + call.factor, start + call.amount);
        return count::release_range(process, rule.resource, next, end);
    }
    if !succeeded {
        return is_out_of_memory(rule, result, call.handle, call.amount)
            .then(|| count::refused(process, rule))?;
    }
    if !matches!(rule.action, Action::Acquire | Action::Retain) {
        return count::open_or_close(process, rule, call.handle);
    }
    let handle = match rule.handle {
        Place::Returned => Some(result),
        Place::Out | Place::OutArray => read_user(call.handle),
        _ => Some(call.handle),
    };
    let Some(handle) = handle else {
        tally(Tally::UnreadableHandle);
        return count::acquire_unseen(process, rule, 1);
    };
    if handle == 0 || count::take_back(process, handle) {
        return None;
    }
    if rule.action == Action::Retain {
        return count::retain(process, rule, handle).map(drop);
    }

    let factor = read_user::<u64>(call.factor);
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
    if length > 1 {
        count::acquire_array(process, rule, array + 8, length - 1);
    }
    let sample = sample::choose(process, rule.resource, handle, size)?;
    if rule.tabled {
        count::watch(process, rule, handle);
    }
    // Last, so that every path looks the same to a verifier, which then walks the stack's code once.
    sample::acquired(context, process, thread, rule_index, &sample)
}

/// Whether a call that has failed was an acquire, and lacked memory.
#[inline(always)]
fn is_out_of_memory(rule: &Rule, result: u64, handle_argument: u64, size: u64) -> bool {
    let status = match rule.handle {
        // Like `malloc`, it has no status.
        Place::Returned if rule.handle_arg == 0 => return size != 0,
        Place::Returned => read_user(handle_argument).unwrap_or(0),
        _ => result as i32,
    };
    let [lowest, highest] = rule.out_of_memory.map(i32::from);
    rule.action == Action::Acquire && (lowest..=highest).contains(&status)
}

/// The library calls its own functions directly. After an indirect call, a callback of the
/// program's has jumped here.
#[inline(always)]
fn follows_direct_call(return_address: u64) -> bool {
    const CALL: u8 = 0xe8;
    read_user::<u64>(return_address - 8)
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
    thread: Option<&Thread>,
    rule_index: u32,
    rule: &Rule,
    handle: u64,
    arguments: &Arguments,
) -> Option<()> {
    match rule.action {
        Action::Release => {
            let (mut ending, mut size) = (Ending::zeroed(), 0);
            let left = count::begin_release(process, rule, handle, (&mut ending, &mut size));
            if left.is_some_and(count::is_watched) {
                sample::reference(process, None, rule.resource, handle, arguments);
            }
            count::finish_release(process, rule, (&ending, size))
        }
        Action::Retain if rule.handle == Place::Argument => {
            count::is_watched(count::retain(process, rule, handle)?).then_some(())?;
            let call = Some((thread?, rule_index));
            sample::reference(process, call, rule.resource, handle, arguments)
        }
        Action::Acquire if rule.size == Size::Argument && arguments.get(rule.size_arg) == 0 => None,
        Action::Acquire | Action::Retain => count::acquire_unseen(process, rule, 1),
        Action::Doubt => count::doubt(process, rule),
        Action::Lend => count::lend(process, handle),
        Action::Open | Action::Close | Action::Reset => count::open_or_close(process, rule, handle),
    }
}
