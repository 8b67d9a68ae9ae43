//! Samples where a process's new pages come from: its page faults, and its mappings, which the
//! kernel can fill without a fault. The daemon keeps the samples that stay resident.

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::btf_maps::{Array, HashMap};
use aya_ebpf::helpers::{
    bpf_get_current_task_btf, bpf_get_prandom_u32, bpf_probe_read_user, bpf_task_pt_regs,
};
use aya_ebpf::macros::btf_map;
use hipleak_common::{
    MMAP_RULE, MOST_PAGE_SAMPLED, Object, PAGE, PAGE_FAULT_RULE, PAGE_RESOURCE, PageSampling,
    Sample,
};

use crate::maps::borrow;
use crate::{atomic, process, sample};

/// The nanoseconds between two samples from one place in the code, about.
const BETWEEN_SAMPLES: u64 = 30_000_000;
/// A place that has calmed down waits for so many events at most before its pace is set anew.
const HEAVIEST: u64 = 4096;
const PLACE_BITS: u32 = 7;
const WATCH_BITS: u32 = 12;
/// What each fault or mapping costs the process, and each sample, in nanoseconds.
/// `cargo xtask bench pages` sets the estimate beside the truth.
const PER_EVENT: u64 = 500;
const PER_SAMPLE: u64 = 20_000;

const SYS_MMAP: u64 = 9;
const SYS_MREMAP: u64 = 25;
const PROT_WRITE: u64 = 2;
/// The offset of `length` in `vm_unmapped_area_info`, where it has been since Linux 3.8.
const AREA_LENGTH: u32 = 8;

#[repr(C)]
struct Pace {
    sampled_at: u64,
    /// One event in so many is sampled.
    weight: u64,
}

/// By the process's id in the daemon's namespace.
#[btf_map]
static PAGE_SAMPLED: HashMap<u32, PageSampling, MOST_PAGE_SAMPLED> = HashMap::new();

/// Each place in the code has its own pace, so that a busy one does not crowd out a slow leak.
#[btf_map]
static PAGE_PACES: Array<Pace, { 1 << PLACE_BITS }> = Array::new();

/// The pages that were sampled last. Another fault on one shows that it had been freed.
#[btf_map]
static PAGES_WATCHED: Array<u64, { 1 << WATCH_BITS }> = Array::new();

/// Runs before each page fault of a sampled process is handled, so most must end in a few steps.
#[inline(always)]
pub fn faulted(address: u64) -> Option<()> {
    let (page, registers) = (address & !(PAGE - 1), user_registers());
    let (watched, tag) = watch(page)?;
    let weight = draw(registers);
    if weight.is_none() && *watched != tag {
        return None;
    }
    let (pid, sampling) = sampled()?;
    charge(sampling, weight);
    // A page that can be read is there already, and is only being made writable, as after a fork.
    // SAFETY: the helper checks the address.
    if unsafe { bpf_probe_read_user(page as *const u8) }.is_ok() {
        return None;
    }
    if *watched == tag {
        *watched = 0;
        sample::report(&object(page, sampling));
    }
    let sample = sample_of(pid, page, 0, weight?, sampling)?;
    // The unwinder steps back from a return address, and this is the very instruction.
    let (ip, sp, bp) = (registers.rip + 1, registers.rsp, registers.rbp);
    sample::report_with_stack(sample, PAGE_FAULT_RULE, ip, sp, bp)
}

/// Runs when the kernel has found free addresses for any process's new mapping.
#[inline(always)]
pub fn mapped(start: u64, area: u64) -> Option<()> {
    let (pid, sampling) = sampled()?;
    let length: u64 = process::read(area, AREA_LENGTH)?;
    if !start.is_multiple_of(PAGE) || length < PAGE {
        return None;
    }
    let moved = |from, size, to| {
        let (object, weight) = (object(from, sampling), 0);
        sample::report(&Sample {
            object,
            at: to,
            size,
            weight,
            pid,
        })
    };
    let registers = user_registers();
    // Even a pause follows the pages that move, or a buffer that grows would lose its samples.
    if sampling.scale == 0 && registers.orig_rax != SYS_MREMAP {
        return None;
    }
    moved(start, length, 0);
    if registers.orig_rax == SYS_MREMAP {
        moved(registers.rdi, registers.rsi, start);
    }
    let weight = draw(registers);
    charge(sampling, weight);
    if registers.orig_rax != SYS_MMAP || registers.rdx & PROT_WRITE == 0 {
        return None;
    }
    // One page stands for the mapping. If a fault brings it in, that takes the sample's place.
    let pages = length / PAGE;
    let page = start + random() % pages.max(1) * PAGE;
    let sample = sample_of(pid, page, PAGE, weight? * pages, sampling)?;
    let (ip, sp, bp) = (registers.rip, registers.rsp, registers.rbp);
    sample::report_with_stack(sample, MMAP_RULE, ip, sp, bp)
}

/// Also begins to watch the page.
#[inline(always)]
fn sample_of(
    pid: u32,
    page: u64,
    size: u64,
    weight: u64,
    sampling: &PageSampling,
) -> Option<Sample> {
    let (watched, tag) = watch(page)?;
    *watched = tag;
    Some(Sample {
        object: object(page, sampling),
        at: process::now(),
        size,
        weight: (weight * u64::from(sampling.scale)).min(u32::MAX.into()) as u32,
        pid,
    })
}

#[inline(always)]
fn object(handle: u64, sampling: &PageSampling) -> Object {
    Object {
        handle,
        serial: sampling.serial,
        resource: PAGE_RESOURCE,
        epoch: 0,
    }
}

#[inline(always)]
fn sampled() -> Option<(u32, &'static mut PageSampling)> {
    let pid = process::pid_in_daemons_namespace(process::current_task())?;
    Some((pid, borrow(PAGE_SAMPLED.get_ptr_mut(pid))?))
}

/// A sample pays for all the events that it stands for.
#[inline(always)]
fn charge(sampling: &mut PageSampling, weight: Option<u64>) {
    let cost = weight.map_or(PER_EVENT, |events| events * PER_EVENT + PER_SAMPLE);
    atomic::add(&mut sampling.nanoseconds, cost);
}

/// Decides at random whether to sample an event; if so, returns how many it stands for.
///
/// Only a sample reads the clock or writes the pace, so threads do not contend for it.
#[inline(always)]
fn draw(registers: &pt_regs) -> Option<u64> {
    // Stacks begin on a page, so within one the stack pointer tells callers apart on any thread.
    let place = (registers.rip << 12) | (registers.rsp % PAGE);
    let pace = borrow(PAGE_PACES.get_ptr_mut(slot(own(place), PLACE_BITS)))?;
    let weight = pace.weight.max(1);
    if !random().is_multiple_of(weight) {
        return None;
    }
    let now = process::now();
    let waited = now - core::mem::replace(&mut pace.sampled_at, now);
    pace.weight = if waited < BETWEEN_SAMPLES {
        HEAVIEST.min(weight + weight / 4 + 1)
    } else {
        weight * BETWEEN_SAMPLES / waited
    };
    Some(weight)
}

#[inline(always)]
fn random() -> u64 {
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { bpf_get_prandom_u32() }.into()
}

/// The slot of a page of this process, and what it holds while that page is watched.
#[inline(always)]
fn watch(page: u64) -> Option<(&'static mut u64, u64)> {
    let tag = own(page);
    Some((
        borrow(PAGES_WATCHED.get_ptr_mut(slot(tag, WATCH_BITS)))?,
        tag,
    ))
}

/// Sets a number apart from the same number in another process.
#[inline(always)]
fn own(number: u64) -> u64 {
    number ^ u64::from(process::ids().0).rotate_right(12)
}

/// Fibonacci hashing.
#[inline(always)]
fn slot(number: u64, bits: u32) -> u32 {
    (number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as u32
}

/// As the thread left user mode, even if the fault came in a system call.
#[inline(always)]
fn user_registers() -> &'static pt_regs {
    // SAFETY: the helpers cannot fail, and the registers stay until the thread returns.
    unsafe { &*(bpf_task_pt_regs(bpf_get_current_task_btf()) as *const pt_regs) }
}
