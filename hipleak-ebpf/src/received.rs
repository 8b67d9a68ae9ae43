//! Counts what a process receives from sockets, which the kernel's own accounts leave out.

use aya_ebpf::btf_maps::HashMap;
use aya_ebpf::macros::btf_map;
use hipleak_common::MAX_RECEIVERS;

use crate::maps::borrow;
use crate::{atomic, process};

const MSG_PEEK: u64 = 2;

/// Bytes, by the process's id in the daemon's namespace. The daemon makes the entries.
#[btf_map]
static RECEIVED: HashMap<u32, u64, MAX_RECEIVERS> = HashMap::new();

/// `result` is the bytes that a call has received, or an error.
#[inline(always)]
pub fn count(result: i32, flags: u64) -> Option<()> {
    let bytes = u64::try_from(result)
        .ok()
        .filter(|_| flags & MSG_PEEK == 0)?;
    let pid = process::pid_in_daemons_namespace(process::current_task())?;
    atomic::add(borrow(RECEIVED.get_ptr_mut(pid))?, bytes);
    Some(())
}
