//! The counters, which are the truth, and the handle table behind some of them.

use aya_ebpf::bindings::BPF_NOEXIST;
use bytemuck::Zeroable;
use hipleak_common::{Action, Counter, HandleKey, ProcessRecord, Rule, Tally};

use crate::atomic::add;
use crate::call::read_user;
use crate::maps::{HANDLES, borrow, config, tally};
use crate::sample;

/// The most resources that one call ends.
const WIDEST_BULK: u8 = 8;
/// The most handles read from one array; the rest are counted as spilled.
const LONGEST_ARRAY: u32 = 64;

/// An object in the handle table.
#[repr(C)]
pub struct Held {
    size: u64,
    references: i32,
    resource: u32,
}

/// What a release will have done if it succeeds.
#[derive(Zeroable)]
pub struct Ending {
    size: u64,
    resource: u8,
    /// Whether an object ends, rather than a reference to it or something unknown.
    ends_object: bool,
    /// Whether the handle table knew the handle.
    was_held: bool,
}

#[inline(always)]
pub fn acquire(process: &mut ProcessRecord, rule: &Rule, handle: u64, size: u64) -> Option<()> {
    let held = rule.tabled && hold(process, rule, handle, size).is_some();
    let counter = counter(process, rule.resource)?;
    add(&mut counter.acquired, 1);
    add(&mut counter.balance, 1);
    if held {
        add(&mut counter.bytes, size as i64);
    } else if rule.tabled {
        add(&mut counter.spilled, 1);
        tally(Tally::HandleTableFull);
    }
    Some(())
}

#[inline(always)]
pub fn refused(process: &mut ProcessRecord, rule: &Rule) -> Option<()> {
    add(&mut counter(process, rule.resource)?.failed, 1);
    Some(())
}

/// Counts the objects whose handles a call has written to `array`.
///
/// A verifier walks every turn of a loop, and that of Linux 6.18 gives up on one with many
/// branches. So this is no loop over [`acquire`], and nothing may follow it.
#[inline(always)]
pub fn acquire_array(
    process: &mut ProcessRecord,
    rule: &Rule,
    array: u64,
    length: u32,
) -> Option<()> {
    let mut key = key(process, rule, 0)?;
    let new = Held {
        size: 0,
        references: 1,
        resource: rule.resource.into(),
    };
    let readable = if has_quota(process, rule)? { length } else { 0 };
    acquire_unseen(process, rule, length)?;
    let spilled = &mut counter(process, rule.resource)?.spilled;
    for index in 0..LONGEST_ARRAY {
        if index >= readable {
            break;
        }
        key.handle = read_user(array + u64::from(index) * 8)?;
        HANDLES.insert(key, &new, 0).ok()?;
        add(spilled, -1);
    }
    Some(())
}

/// Counts objects whose handles are not known.
#[inline(always)]
pub fn acquire_unseen(process: &mut ProcessRecord, rule: &Rule, objects: u32) -> Option<()> {
    let counter = counter(process, rule.resource)?;
    add(&mut counter.acquired, objects.into());
    add(&mut counter.balance, objects.into());
    if rule.tabled {
        add(&mut counter.spilled, objects as i32);
    }
    Some(())
}

#[inline(always)]
pub fn retain(process: &mut ProcessRecord, rule: &Rule, handle: u64) -> Option<()> {
    let held = borrow(HANDLES.get_ptr_mut(key(process, rule, handle)?));
    let counter = counter(process, rule.resource)?;
    add(&mut counter.balance, 1);
    if let Some(held) = held {
        add(&mut held.references, 1);
    } else if counter.spilled > 0 {
        // Its release will look like that of a spilled object, so this must look like one made.
        add(&mut counter.acquired, 1);
        add(&mut counter.spilled, 1);
    }
    Some(())
}

/// Lets go of the handle; the counters wait for [`finish_release`], since they never go back.
#[inline(always)]
pub fn begin_release(
    process: &mut ProcessRecord,
    rule: &Rule,
    handle: u64,
    ending: &mut Ending,
) -> Option<()> {
    *ending = Ending {
        size: 0,
        resource: rule.resource,
        ends_object: !rule.tabled,
        was_held: false,
    };
    if rule.tabled {
        let key = key(process, rule, handle)?;
        if let Some(held) = borrow(HANDLES.get_ptr_mut(key)) {
            (ending.size, ending.resource, ending.was_held) =
                (held.size, held.resource as u8, true);
            ending.ends_object = add(&mut held.references, -1) == 1;
            if ending.ends_object {
                let _ = HANDLES.remove(key);
            }
        } else if counter(process, rule.resource)?.spilled > 0 {
            ending.ends_object = true;
        } else if counter(process, rule.partner)?.spilled > 0 {
            (ending.resource, ending.ends_object) = (rule.partner, true);
        }
    }
    ending
        .ends_object
        .then(|| sample::released(process, ending.resource, handle))?
}

#[inline(always)]
pub fn finish_release(
    process: &mut ProcessRecord,
    rule: &Rule,
    handle: u64,
    ending: &Ending,
    succeeded: bool,
) -> Option<()> {
    if !succeeded {
        return ending
            .was_held
            .then(|| restore(process, rule, handle, ending))?;
    }
    let counter = counter(process, ending.resource)?;
    add(&mut counter.balance, -1);
    if ending.ends_object {
        add(&mut counter.released, 1);
        if ending.was_held {
            add(&mut counter.bytes, -(ending.size as i64));
        } else if rule.tabled {
            add(&mut counter.spilled, -1);
        }
    }
    Some(())
}

#[inline(always)]
fn restore(process: &mut ProcessRecord, rule: &Rule, handle: u64, ending: &Ending) -> Option<()> {
    let key = key(process, rule, handle)?;
    if let Some(held) = borrow(HANDLES.get_ptr_mut(key)) {
        add(&mut held.references, 1);
    } else if HANDLES
        .insert(
            key,
            Held {
                size: ending.size,
                references: 1,
                resource: ending.resource.into(),
            },
            0,
        )
        .is_err()
    {
        let counter = counter(process, ending.resource)?;
        add(&mut counter.spilled, 1);
        add(&mut counter.bytes, -(ending.size as i64));
    }
    Some(())
}

/// Handles [`Action::Open`], [`Action::Close`] and [`Action::Reset`].
#[inline(always)]
pub fn open_or_close(process: &mut ProcessRecord, rule: &Rule, device: u64) -> Option<()> {
    if rule.action != Action::Reset {
        let mut in_use = false;
        for_each_ended(process, rule, |counter| in_use |= counter.balance > 0);
        let opens = process.opens.get_mut(usize::from(rule.scope))?;
        let depth = &mut opens.by_device[device as usize % 16];
        if rule.action == Action::Open {
            // Objects with no open before them: the first open came before the attach.
            let count = if in_use && opens.total == 0 { 2 } else { 1 };
            add(depth, count);
            add(&mut opens.total, count);
            return None;
        }
        if *depth > 0 {
            add(&mut opens.total, -1);
            if add(depth, -1) > 1 {
                return None;
            }
        }
    }
    let tabled = process.has_handles != 0;
    for_each_ended(process, rule, |counter| {
        counter.released = counter.released.max(counter.acquired);
        (
            counter.balance,
            counter.bytes,
            counter.spilled,
            counter.pace.peak,
        ) = (0, 0, 0, 0);
        counter.epoch += 1;
    });
    if tabled {
        tally(Tally::Orphanings);
    }
    Some(())
}

#[inline(always)]
fn for_each_ended(process: &mut ProcessRecord, rule: &Rule, mut visit: impl FnMut(&mut Counter)) {
    for step in 0..WIDEST_BULK {
        match counter(process, rule.resource.wrapping_add(step)) {
            Some(counter) if rule.resource.wrapping_add(step) <= rule.partner => visit(counter),
            _ => break,
        }
    }
}

/// Enters an object in the handle table, if it has room.
#[inline(always)]
fn hold(process: &mut ProcessRecord, rule: &Rule, handle: u64, size: u64) -> Option<()> {
    let key = key(process, rule, handle)?;
    let new = Held {
        size,
        references: 1,
        resource: rule.resource.into(),
    };
    if let Some(old) = borrow(HANDLES.get_ptr_mut(key)) {
        // The runtime reuses the handle, so its last owner ended unseen.
        let counter = counter(process, old.resource as u8)?;
        add(&mut counter.released, 1);
        add(&mut counter.bytes, -(old.size as i64));
        *old = new;
        return Some(());
    }
    has_quota(process, rule)?.then(|| HANDLES.insert(key, new, BPF_NOEXIST.into()).ok())?
}

/// Whether the handle table may take more of this resource.
#[inline(always)]
fn has_quota(process: &mut ProcessRecord, rule: &Rule) -> Option<bool> {
    process.has_handles = 1;
    let counter = counter(process, rule.resource)?;
    let held = counter.acquired.wrapping_sub(counter.released) as i64 - i64::from(counter.spilled);
    Some(held < config(|c| &c.handle_quota).into())
}

#[inline(always)]
fn key(process: &mut ProcessRecord, rule: &Rule, handle: u64) -> Option<HandleKey> {
    let resource = rule.resource.min(rule.partner);
    let epoch = counter(process, resource)?.epoch as u16;
    Some(HandleKey {
        handle,
        serial: process.serial,
        resource: resource.into(),
        epoch,
    })
}

#[inline(always)]
pub fn counter(process: &mut ProcessRecord, resource: u8) -> Option<&mut Counter> {
    // Opaque, so that the verifier sees the very register that was checked used as the index.
    process
        .counters
        .get_mut(core::hint::black_box(usize::from(resource)))
}
