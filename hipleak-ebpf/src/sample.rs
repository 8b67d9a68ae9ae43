//! Feeds the ledger: a weighted sample of the acquires, and every release.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_ringbuf_query};
use aya_ebpf::programs::RetProbeContext;
use hipleak_common::{
    Cookie, Counter, Object, ProcessRecord, Sample, StackSample, Tally, ThreadStack,
};

use crate::arguments::{Arguments, read_user};
use crate::count::counter;
use crate::maps::{EVENTS, config, tally};
use crate::thread::Thread;
use crate::{atomic, process, stack};

/// Samples a second while a count grows. In HIP 5.2's stream leak, 1 signal in 40 survives.
const WHILE_GROWING: u32 = 100;
/// Samples a second otherwise.
const WHILE_LEVEL: u32 = 8;

/// `None` for an acquire that is not sampled.
#[inline(always)]
pub fn choose(process: &mut ProcessRecord, resource: u8, handle: u64, size: u64) -> Option<Sample> {
    let at = process::now();
    let weight = draw(counter(process, resource)?, at)?;
    Some(Sample {
        object: object(process, resource, handle)?,
        at,
        size,
        weight,
        pid: process.pid,
    })
}

#[inline(always)]
pub fn acquired(
    context: &RetProbeContext,
    process: &mut ProcessRecord,
    thread: &Thread,
    rule: u32,
    sample: &Sample,
) -> Option<()> {
    let waiting = waiting();
    if !has_room_for_stack(waiting) {
        tally(Tally::StackSkipped);
        return send(sample, waiting);
    }
    // SAFETY: the context is the thread's registers.
    let registers = unsafe { &*context.regs };
    // Inlined, as Linux 6.1 gives up on pruning paths once it has to follow one into a function.
    send_with_stack(
        process,
        sample,
        thread,
        rule,
        waiting,
        #[inline(always)]
        |stack| {
            stack::capture(registers.rip, registers.rsp, registers.rbp, stack);
        },
    )
}

/// Tells of a reference to a sampled object, from a call's entry: of a retain, which comes with its
/// thread and rule and takes the stack, or else of a release. It stands for no acquire, and its
/// size is the caller's stack pointer, by which the ledger pairs the two.
#[inline(always)]
pub fn reference(
    process: &mut ProcessRecord,
    retain: Option<(&Thread, u32)>,
    resource: u8,
    handle: u64,
    arguments: &Arguments,
) -> Option<()> {
    let sp = arguments.sp + 8;
    let sample = Sample {
        object: object(process, resource, handle)?,
        at: process::now(),
        size: sp,
        weight: 0,
        pid: process.pid,
    };
    let waiting = waiting();
    let Some((thread, rule)) = retain else {
        return send(&sample, waiting);
    };
    let ip = read_user(arguments.sp).filter(|_| has_room_for_stack(waiting))?;
    send_with_stack(process, &sample, thread, rule, waiting, |stack| {
        (stack.python.minor, stack.python.depth) = (0, 0);
        stack::capture_native(ip, sp, arguments.bp, stack);
    })
}

/// Half of the ring is kept for releases: a lost one would leave a false survivor.
#[inline(always)]
fn has_room_for_stack(waiting: u64) -> bool {
    waiting + size_of::<StackSample>() as u64 <= ring_size() / 2
}

/// The time that it takes counts as the probes' cost, on top of the call's own.
#[inline(always)]
fn send_with_stack(
    process: &mut ProcessRecord,
    sample: &Sample,
    thread: &Thread,
    rule: u32,
    waiting: u64,
    capture: impl FnOnce(&mut ThreadStack),
) -> Option<()> {
    let Some(mut entry) = EVENTS.reserve_untyped::<StackSample>(0) else {
        tally(Tally::RingFull);
        return None;
    };
    // SAFETY: the entry is ours until it is submitted, and any bytes are a valid `StackSample`.
    let event = unsafe { entry.assume_init_mut() };
    (event.sample, event.rule) = (*sample, rule);
    for (outer, call) in event.outer.iter_mut().zip(&thread.calls) {
        *outer = call.slot;
    }
    capture(&mut event.stack);
    entry.submit(wakeup(waiting, size_of::<StackSample>()));
    let cost = (process::now() - sample.at) / u64::from(Cookie::COST_UNIT_NS);
    atomic::add(
        &mut counter(process, sample.object.resource as u8)?.cost,
        cost,
    );
    Some(())
}

#[inline(always)]
fn object(process: &mut ProcessRecord, resource: u8, handle: u64) -> Option<Object> {
    Some(Object {
        handle,
        serial: process.serial,
        resource: resource.into(),
        epoch: counter(process, resource)?.epoch as u16,
    })
}

#[inline(always)]
pub fn released(process: &mut ProcessRecord, resource: u8, handle: u64) -> Option<()> {
    if send(&object(process, resource, handle)?, waiting()).is_none() {
        atomic::add(&mut counter(process, resource)?.lost_releases, 1);
    }
    Some(())
}

/// Decides at random whether to sample an acquire; if so, returns how many it stands for.
///
/// Threads race on the pace, which only moves the rate: the weight always matches the odds.
#[inline(always)]
fn draw(counter: &mut Counter, now: u64) -> Option<u32> {
    let (pace, window) = (&mut counter.pace, (now >> 30) as u32);
    if window != pace.window {
        let level = counter.balance as i32;
        pace.wanted = if level > pace.peak {
            WHILE_GROWING
        } else {
            WHILE_LEVEL
        };
        // The peak sinks towards the level, so that an old spike cannot mask a new leak for long.
        pace.peak = level.max(pace.peak.wrapping_sub(pace.peak.wrapping_sub(level) >> 4));
        pace.seen_before = if window == pace.window + 1 {
            pace.seen
        } else {
            0
        };
        (pace.window, pace.seen) = (window, 0);
    }
    pace.seen += 1;
    let weight = pace
        .seen
        .max(pace.seen_before)
        .div_ceil(pace.wanted.max(1))
        .max(1);
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { bpf_get_prandom_u32() }
        .is_multiple_of(weight)
        .then_some(weight)
}

#[inline(always)]
fn send<T>(event: &T, waiting: u64) -> Option<()> {
    let sent = EVENTS
        .output_untyped::<T>(event, wakeup(waiting, size_of::<T>()))
        .ok();
    if sent.is_none() {
        tally(Tally::RingFull);
    }
    sent
}

/// A wake-up costs the caller ten times the event, so only the event that crosses a mark pays it.
#[inline(always)]
fn wakeup(waiting: u64, size: usize) -> u64 {
    const HEADER: u64 = 8;
    let mark = ring_size() / 8;
    let crosses = waiting < mark && waiting + size as u64 + HEADER >= mark;
    if crosses {
        BPF_RB_FORCE_WAKEUP
    } else {
        BPF_RB_NO_WAKEUP
    }
    .into()
}

#[inline(always)]
fn waiting() -> u64 {
    // SAFETY: the loader turns the static's address into the map's.
    unsafe {
        bpf_ringbuf_query(
            (&raw const EVENTS).cast_mut().cast(),
            BPF_RB_AVAIL_DATA.into(),
        )
    }
}

#[inline(always)]
fn ring_size() -> u64 {
    config(|c| &c.ring_size).into()
}

/// Sends an event that no counter answers for.
#[inline(always)]
pub fn report<T>(event: &T) -> Option<()> {
    send(event, waiting())
}

/// Sends a sample of the thread outside any probed call, if there is room for its stack.
#[inline(always)]
pub fn report_with_stack(sample: Sample, rule: u32, ip: u64, sp: u64, bp: u64) -> Option<()> {
    let waiting = waiting();
    if !has_room_for_stack(waiting) {
        tally(Tally::StackSkipped);
        return None;
    }
    let mut entry = EVENTS.reserve_untyped::<StackSample>(0)?;
    // SAFETY: the entry is ours until it is submitted, and any bytes are a valid `StackSample`.
    let event = unsafe { entry.assume_init_mut() };
    (event.sample, event.rule, event.outer) = (sample, rule, crate::maps::zeroed());
    stack::capture(ip, sp, bp, &mut event.stack);
    entry.submit(wakeup(waiting, size_of::<StackSample>()));
    Some(())
}
