//! Conditions as numbers, zero or one, for the probes' long loops.
//!
//! Such a loop may branch only to leave. At a branch that rejoins, Linux 6.18's verifier walks all
//! the later turns again, and gives up.
#![expect(clippy::inline_always, reason = "a call would cost more than these do")]

/// For signed numbers whose difference does not overflow.
#[inline(always)]
pub fn less(left: u64, right: u64) -> u64 {
    opaque(left.wrapping_sub(right) >> 63)
}

#[inline(always)]
pub fn equal(left: u64, right: u64) -> u64 {
    // Only zero gains its top bit by losing one.
    let difference = left ^ right;
    less(opaque(difference.wrapping_sub(1)) & !difference, 0)
}

#[inline(always)]
pub fn select(condition: u64, if_one: u64, if_zero: u64) -> u64 {
    opaque(if_zero.wrapping_add(if_one.wrapping_sub(if_zero).wrapping_mul(condition)))
}

/// Keeps LLVM from making a branch of a condition, and from putting a step off while its inputs
/// fill the stack. `black_box` itself takes room there.
#[inline(always)]
pub fn opaque(number: u64) -> u64 {
    #[cfg(target_arch = "bpf")]
    let number = {
        let mut number = number;
        // SAFETY: it changes nothing. With no instruction at all, the kernel refuses the line table.
        unsafe { core::arch::asm!("{} += 0", inout(reg) number, options(nomem, nostack)) };
        number
    };
    number
}
