//! One pass over all of a library's code.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl};
use object::{LittleEndian as LE, elf, read::elf::SectionHeader};

use super::filling::{self, Table};
use crate::collect::elf::file::{Elf, Exports};

/// The shortest and longest stretch without a branch that may be filling a table.
const FILLING: Range<usize> = 32..4096;
/// ROCr has about 1.4 MB of code.
const MAX_CODE: u64 = 4 << 20;
const MAX_TABLES: usize = 256;

#[derive(Default)]
pub struct Sweep {
    /// Every row of function addresses that the code writes out.
    pub tables: Vec<Table>,
    /// Whatever could be called through a pointer or from another file.
    pub addresses_taken: BTreeSet<u64>,
    /// Direct jumps, from and to.
    jumps: Vec<(u64, u64)>,
}

impl Sweep {
    pub fn of(elf: &Elf, exports: &Exports) -> Option<Self> {
        let mut sections = elf.sections().ok()?;
        let pointers = elf.own_pointers(&sections)?;
        sections.retain(|section| section.sh_flags(LE) & u64::from(elf::SHF_EXECINSTR) != 0);
        let mut sweep = Self::default();
        let exported = exports.functions().map(|(_, function)| function.start);
        sweep.addresses_taken = pointers.values().copied().chain(exported).collect();
        let mut allowed = MAX_CODE;
        for section in sections {
            allowed = allowed.checked_sub(section.sh_size(LE))?;
            let code = elf.bytes(section.sh_offset(LE), section.sh_size(LE)).ok()?;
            sweep.decode(&code, section.sh_addr(LE), &pointers);
        }
        (sweep.tables.len() <= MAX_TABLES).then_some(sweep)
    }

    fn decode(&mut self, code: &[u8], address: u64, pointers: &BTreeMap<u64, u64>) {
        let addresses = address..address.saturating_add(code.len() as u64);
        let mut stretch = Vec::new();
        for step in Decoder::with_ip(64, code, address, DecoderOptions::NONE) {
            if step.code() == Code::Lea_r64_m && step.is_ip_rel_memory_operand() {
                self.addresses_taken.insert(step.ip_rel_memory_address());
            }
            match step.flow_control() {
                FlowControl::Next if stretch.len() < FILLING.end => {
                    stretch.push(step);
                    continue;
                }
                FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                    self.jumps.push((step.ip(), step.near_branch_target()));
                }
                _ => {}
            }
            if stretch.len() >= FILLING.start {
                self.tables
                    .extend(filling::tables(&stretch, pointers, &addresses));
            }
            stretch.clear();
        }
    }

    /// Where the jumps into `target` are.
    pub fn jumps_into(&self, target: &Range<u64>) -> impl Iterator<Item = u64> {
        let jumps = self.jumps.iter().filter(|(_, to)| target.contains(to));
        jumps.map(|&(from, _)| from)
    }
}
