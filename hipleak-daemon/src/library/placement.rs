//! Chooses the instruction to probe.
//!
//! A probe replaces one instruction, which the kernel must then run for the process. It emulates
//! a few and single-steps the rest, at about three times the cost.

use std::{collections::BTreeMap, ops::Range};

use super::{
    LibraryError, Result,
    elf::{Elf, Exports},
};

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// Where to probe a function. Arguments and stack there are as they were at the call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The file offset to probe.
    pub offset: u64,
    /// The file offset of the exported symbol.
    pub export_offset: u64,
    /// Whether the kernel emulates the instruction at `offset`.
    pub emulated: bool,
    /// If set, the library also calls `offset` for its own purposes. Calls that return into these
    /// file offsets never passed the export, and must not count.
    pub own_code: Option<Range<u64>>,
}

/// The placement of every exported function.
pub(super) fn of_exports(elf: &Elf, exports: &Exports) -> Result<BTreeMap<String, Placement>> {
    exports
        .functions()
        .map(|(name, function)| Ok((name.to_owned(), within(elf, &function)?)))
        .collect()
}

/// The cheapest instruction that runs exactly once in each call of `function`, before any other
/// that has an effect.
pub(super) fn within(elf: &Elf, function: &Range<u64>) -> Result<Placement> {
    let start = elf
        .code_offset(function.start)
        .ok_or(LibraryError::Damaged("a function is outside the code"))?;
    // By offset, since overlapping segments could give the address other bytes.
    let head = elf.bytes(start, 8)?;
    let skips = head.strip_prefix(&ENDBR64).is_some_and(is_emulated)
        && never_jumps_past_endbr64(elf, function);
    Ok(Placement {
        offset: start + if skips { ENDBR64.len() as u64 } else { 0 },
        export_offset: start,
        emulated: skips || is_emulated(&head),
        own_code: None,
    })
}

/// `push` of a register, relative `jmp` and one-byte `nop`, which every supported kernel emulates
/// (`push_setup_xol_ops` and `branch_setup_xol_ops` in `arch/x86/kernel/uprobes.c`).
fn is_emulated(code: &[u8]) -> bool {
    matches!(
        code,
        [0x50..=0x57 | 0xe9 | 0xeb | 0x90, ..] | [0x41, 0x50..=0x57, ..]
    )
}

fn never_jumps_past_endbr64(elf: &Elf, function: &Range<u64>) -> bool {
    let target = function.start.wrapping_add(ENDBR64.len() as u64);
    elf.instructions(function).is_some_and(|code| {
        code.len() > 1 && code.iter().all(|step| step.near_branch_target() != target)
    })
}
