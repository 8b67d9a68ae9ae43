//! Takes the current thread's native and Python stacks.

use aya_ebpf::btf_maps::Array;
use aya_ebpf::helpers::generated::bpf_probe_read_user;
use aya_ebpf::macros::btf_map;
use hipleak_common::{Memory, PYTHON_LAYOUTS, PythonLayout, STACK_BYTES, ThreadStack};

use crate::maps::config;
use crate::process;

/// The versions of Python that are understood.
#[btf_map]
static PYTHONS: Array<PythonLayout, { PYTHON_LAYOUTS as usize }> = Array::new();

/// Fills `stack` in place, given the thread's registers in user mode. It works in any program that
/// runs in the thread's context, and is most of that program's cost to the verifier.
#[inline(always)]
pub fn capture(ip: u64, sp: u64, bp: u64, stack: &mut ThreadStack) {
    // SAFETY: `bytes` follows whole words, is larger than the scratch, and is filled only below.
    let scratch = unsafe { &mut *stack.bytes.as_mut_ptr().cast() };
    let most = config(|c| &c.python_frames).into();
    let layouts = |index| PYTHONS.get(index);
    stack
        .python
        .capture(&User, process::thread_pointer(), most, layouts, scratch);
    capture_native(ip, sp, bp, stack);
}

/// The same without the Python frames, which it leaves as they are.
#[inline(always)]
pub fn capture_native(ip: u64, sp: u64, bp: u64, stack: &mut ThreadStack) {
    (stack.ip, stack.sp, stack.bp) = (ip, sp, bp);
    stack.length = copy_native(sp, &mut stack.bytes);
}

/// A read fails whole if it runs past the end of the stack, so ask for less and less.
#[inline(always)]
fn copy_native(sp: u64, bytes: &mut [u8; STACK_BYTES]) -> u64 {
    for length in [STACK_BYTES, 4096, 3072, 2048, 1024, 512] {
        if User.read(sp, &mut bytes[..length]) == 0 {
            return length as u64;
        }
    }
    0
}

/// The current process's memory.
struct User;

impl Memory for User {
    #[inline(always)]
    fn read(&self, address: u64, bytes: &mut [u8]) -> i64 {
        let (start, size) = (bytes.as_mut_ptr().cast(), bytes.len() as u32);
        // SAFETY: the helper checks the address, and writes only to `bytes`.
        unsafe { bpf_probe_read_user(start, size, address as *const _) }
    }
}
