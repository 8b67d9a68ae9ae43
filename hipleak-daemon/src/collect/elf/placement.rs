//! Chooses the instruction to probe.
//!
//! A probe replaces one instruction, which the kernel must then run for the process. It emulates
//! a few and single-steps the rest, at three to ten times the cost.

use std::{collections::BTreeMap, ops::Range};

use iced_x86::{Instruction, Mnemonic};

use super::{
    LibraryError, Result,
    file::{Elf, Exports},
};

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
/// that changes more than the flags.
pub(super) fn within(elf: &Elf, function: &Range<u64>) -> Result<Placement> {
    let start = elf
        .code_offset(function.start)
        .ok_or(LibraryError::Damaged("a function is outside the code"))?;
    let skipped = if is_emulated(&elf.bytes(start, 2)?) {
        Some(0)
    } else {
        prelude(elf, function, start)
    };
    Ok(Placement {
        offset: start + skipped.unwrap_or(0),
        export_offset: start,
        emulated: skipped.is_some(),
        own_code: None,
    })
}

/// How many bytes of harmless instructions lead up to an emulated one, if no jump lands among them.
fn prelude(elf: &Elf, function: &Range<u64>, start: u64) -> Option<u64> {
    let code = elf.instructions(function)?;
    let probed = code.iter().find(|step| !changes_only_flags(step))?;
    let length = probed.ip() - function.start;
    let through_probed = probed.next_ip() - function.start;
    // Overlapping segments could give the address other bytes than the offset has.
    let head = elf.bytes(start, through_probed).ok()?;
    let is_same = head == elf.loaded(function.start, through_probed).ok()?;
    let entered_late = code
        .iter()
        .any(|step| (function.start + 1..=probed.ip()).contains(&step.near_branch_target()));
    let is_cheap = is_emulated(&head[head.len() - probed.len()..]);
    (is_same && is_cheap && !entered_late).then_some(length)
}

fn changes_only_flags(step: &Instruction) -> bool {
    matches!(
        step.mnemonic(),
        Mnemonic::Endbr64 | Mnemonic::Cmp | Mnemonic::Test
    )
}

/// `push` of a register, relative jumps and one-byte `nop`, which every supported kernel emulates
/// (`push_setup_xol_ops` and `branch_setup_xol_ops` in `arch/x86/kernel/uprobes.c`).
fn is_emulated(code: &[u8]) -> bool {
    matches!(
        code,
        [0x50..=0x57 | 0x70..=0x7f | 0xe9 | 0xeb | 0x90, ..]
            | [0x41, 0x50..=0x57, ..]
            | [0x0f, 0x80..=0x8f, ..]
    )
}
