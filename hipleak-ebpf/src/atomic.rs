//! Atomic updates of map values, which other CPUs change at the same time.

use core::intrinsics::AtomicOrdering::SeqCst;
use core::intrinsics::{atomic_cxchg, atomic_xadd};

/// Adds `delta` and returns the value before. With `Relaxed`, LLVM returns a wrong value.
#[inline(always)]
pub fn add<T: Copy>(place: &mut T, delta: T) -> T {
    // SAFETY: a reference is valid and aligned, and every caller passes a 32- or 64-bit integer.
    unsafe { atomic_xadd::<T, T, { SeqCst }>(place, delta) }
}

/// Stores `value` unless another CPU has stored one first.
#[inline(always)]
pub fn set_if_zero(place: &mut u32, value: u32) {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_cxchg::<u32, { SeqCst }, { SeqCst }>(place, 0, value) };
}
