//! Moves the three signal probes from HSA's exports to the functions behind them.
//!
//! An export is `mov table(%rip), %rax; jmp *slot(%rax)`, which the kernel must single-step. The
//! functions in the table begin with a `push`, which it emulates. They have no symbols, and the
//! tables are filled at load time, so they are found in the code that does the filling.
//! `docs/safety.md` says why the counts stay the same.

mod filling;
mod sweep;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use iced_x86::{Code, Instruction, Mnemonic, Register};

use self::sweep::Sweep;
use super::{
    Placement,
    file::{Elf, Exports},
    placement,
};

const CREATE: &str = "hsa_signal_create";
const AMD_CREATE: &str = "hsa_amd_signal_create";
const DESTROY: &str = "hsa_signal_destroy";
/// A table begins with its version.
const FIRST_SLOT: u64 = 16;
/// A probe's cookie has room for no more.
const MAX_OWN_CODE: u64 = 1000 << 12;
const MAX_JUMPERS: usize = 32;

/// Changes `placements` if the file proves all of it safe, and else leaves them as they are.
pub(super) fn move_signal_probes(
    elf: &Elf,
    exports: &Exports,
    placements: &mut BTreeMap<String, Placement>,
) {
    if let Some(moved) = behind_exports(elf, exports) {
        // Its function only jumps into the other creator's, so one probe counts both.
        placements.remove(CREATE);
        placements.extend(moved);
    }
}

fn behind_exports(elf: &Elf, exports: &Exports) -> Option<Vec<(String, Placement)>> {
    let stubs = [CREATE, AMD_CREATE, DESTROY].map(|name| Stub::read(elf, exports, name));
    let [Some(create), Some(amd_create), Some(destroy)] = &stubs else {
        return None;
    };
    let sweep = Sweep::of(elf, exports)?;
    let [forwarder, creator, destroyer] = functions(elf, &sweep, [create, amd_create, destroy])?;
    if outsiders_can_slip_in(elf, &sweep, &forwarder, [&creator, &destroyer])? {
        return None;
    }
    let mut segments = elf.code_segments();
    let (Some((own_code, _)), None) = (segments.next(), segments.next()) else {
        return None;
    };
    if own_code.end - own_code.start > MAX_OWN_CODE {
        return None;
    }
    [(amd_create, creator), (destroy, destroyer)]
        .into_iter()
        .map(|(stub, function)| {
            let placement = Placement {
                export_offset: elf.code_offset(stub.address)?,
                own_code: Some(own_code.clone()),
                ..placement::within(elf, &function).ok()?
            };
            placement
                .emulated
                .then(|| (stub.name.to_owned(), placement))
        })
        .collect()
}

struct Stub {
    name: &'static str,
    address: u64,
    /// The address of the pointer to its table.
    table: u64,
    /// The distance of its function from the table's first.
    slot: u64,
}

impl Stub {
    fn read(elf: &Elf, exports: &Exports, name: &'static str) -> Option<Self> {
        let (_, function) = exports.functions().find(|export| export.0 == name)?;
        let [load, jump] = body(elf, &function)?;
        let is_stub = load.code() == Code::Mov_r64_rm64
            && load.is_ip_rel_memory_operand()
            && load.op0_register() == Register::RAX
            && jump.code() == Code::Jmp_rm64
            && (jump.memory_base(), jump.memory_index()) == (Register::RAX, Register::None);
        let slot = jump.memory_displacement64().checked_sub(FIRST_SLOT)?;
        is_stub.then_some(Self {
            name,
            address: function.start,
            table: load.ip_rel_memory_address(),
            slot,
        })
    }
}

/// The functions behind the three stubs, if the tables allow just one answer.
///
/// Nothing says which table is which, but the slots confirm each other: the first creator's must
/// hold a function that forwards to the very function in the second creator's.
fn functions(elf: &Elf, sweep: &Sweep, stubs: [&Stub; 3]) -> Option<[Range<u64>; 3]> {
    let [create, amd_create, destroy] = stubs;
    if create.table != destroy.table {
        return None;
    }
    let function_at = |start| elf.function_around(start).filter(|f| f.start == start);
    let mut answers = sweep.tables.iter().filter_map(|core| {
        let forwarder = function_at(*core.get(&create.slot)?)?;
        let creator = function_at(forwards_to(elf, &forwarder)?)?;
        let destroyer = function_at(*core.get(&destroy.slot)?)?;
        let mut slots = sweep.tables.iter().map(|table| table.get(&amd_create.slot));
        (slots.any(|slot| slot == Some(&creator.start))).then_some([forwarder, creator, destroyer])
    });
    let first = answers.next()?;
    answers.all(|other| other == first).then_some(first)
}

/// `g`, if `function` is exactly `return g(a, b, c, 0, d)`.
fn forwards_to(elf: &Elf, function: &Range<u64>) -> Option<u64> {
    let [shift, zero, jump] = body(elf, function)?;
    let parts = |step: Instruction| (step.mnemonic(), step.op0_register(), step.op1_register());
    (parts(shift) == (Mnemonic::Mov, Register::R8, Register::RCX)
        && parts(zero) == (Mnemonic::Xor, Register::ECX, Register::ECX)
        && jump.is_jmp_short_or_near())
    .then(|| jump.near_branch_target())
}

/// The instructions of a function that has exactly `N`, apart from `endbr64` and padding.
fn body<const N: usize>(elf: &Elf, function: &Range<u64>) -> Option<[Instruction; N]> {
    let mut code = elf.instructions(function)?;
    code.retain(|step| !matches!(step.mnemonic(), Mnemonic::Endbr64 | Mnemonic::Nop));
    code.try_into().ok()
}

/// Whether one of ROCr's own calls could bear an outsider's return address, and so be counted.
///
/// That takes a chain of tail jumps that begins in a function which outsiders can call.
fn outsiders_can_slip_in(
    elf: &Elf,
    sweep: &Sweep,
    forwarder: &Range<u64>,
    probed: [&Range<u64>; 2],
) -> Option<bool> {
    // Up to the instruction after `endbr64`; a function's cold part may jump back further in.
    let entry = |function: &Range<u64>| function.start..function.start.saturating_add(5);
    let mut targets = vec![entry(forwarder), entry(probed[0]), entry(probed[1])];
    let mut seen = BTreeSet::from([forwarder.start]);
    while let Some(target) = targets.pop() {
        for from in sweep.jumps_into(&target) {
            let jumper = elf.function_around(from)?;
            if seen.insert(jumper.start) {
                if sweep.addresses_taken.contains(&jumper.start) || seen.len() > MAX_JUMPERS {
                    return Some(true);
                }
                targets.push(jumper);
            }
        }
    }
    Some(false)
}
