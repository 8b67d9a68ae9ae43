//! The handle table, which all processes share.

use aya_ebpf::bindings::BPF_NOEXIST;
use hipleak_common::{Counter, HandleKey, ProcessRecord, Tally};

use crate::count::counter;
use crate::maps::{HANDLES, add_to_tally, borrow, config, read_tally};

/// An object in the handle table.
#[repr(C)]
pub struct Held {
    pub size: u64,
    pub references: i32,
    pub resource: u16,
    /// How many more changes of `references` the ledger is told of.
    pub watched: u16,
}

impl Held {
    #[inline(always)]
    pub fn new(resource: u8, size: u64) -> Self {
        Self {
            size,
            references: 1,
            resource: resource.into(),
            watched: 0,
        }
    }
}

/// `family` is the first of the resources that share their handles.
#[inline(always)]
pub fn key(process: &mut ProcessRecord, family: u8, handle: u64) -> Option<HandleKey> {
    Some(HandleKey {
        handle,
        serial: process.serial,
        resource: family.into(),
        epoch: counter(process, family)?.epoch as u16,
    })
}

#[inline(always)]
pub fn find(key: &HandleKey) -> Option<&'static mut Held> {
    borrow(HANDLES.get_ptr_mut(key))
}

#[inline(always)]
pub fn insert(key: &HandleKey, held: &Held) -> Option<()> {
    HANDLES.insert(key, held, BPF_NOEXIST.into()).ok()?;
    add_to_tally(Tally::HandlesEntered, 1);
    Some(())
}

#[inline(always)]
pub fn remove(key: &HandleKey) -> Option<()> {
    HANDLES.remove(key).ok()?;
    add_to_tally(Tally::HandlesEntered, -1);
    Some(())
}

/// Whether the table takes more of a resource. None may hold more entries than are free, so one
/// leak takes half of the table, and any number of them leave room for the next process.
#[inline(always)]
pub fn has_room(counter: &Counter) -> bool {
    let held = counter.acquired.wrapping_sub(counter.released) as i64 - i64::from(counter.spilled);
    let used = read_tally(Tally::HandlesEntered).wrapping_sub(read_tally(Tally::HandlesSwept));
    held < i64::from(config(|c| &c.handles)) - used as i64
}
