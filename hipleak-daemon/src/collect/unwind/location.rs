//! What a file says about one call in it.

use std::fs::File;

use super::{api, cfi::Rule, demangle};
use crate::catalog::Runtime;
use crate::collect::elf::file::Elf;

#[derive(Default)]
pub struct Location {
    /// The address of the call's last byte, as the file counts.
    pub address: Option<u64>,
    pub function: Option<String>,
    /// The runtime's entry point that it calls, if the instruction tells.
    pub calls: Option<(String, Runtime)>,
    /// How to get to the function's caller.
    pub rule: Option<Rule>,
}

impl Location {
    /// Reads the call whose last byte is at the file offset `offset`.
    pub fn read(file: &File, offset: u64) -> Option<Self> {
        let elf = Elf::parse(file).ok()?;
        let address = elf.code_address(offset)?;
        Some(Self {
            address: Some(address),
            rule: Rule::read(&elf, address),
            calls: api::called_before(&elf, address.checked_add(1)?),
            function: elf.symbol_covering(address).map(|s| demangle::readable(&s)),
        })
    }

    /// About what it takes on the heap.
    pub fn bytes(&self) -> usize {
        let names = self.function.iter().chain(self.calls.iter().map(|c| &c.0));
        size_of::<Self>() + Rule::MAX_HEAP + names.map(String::capacity).sum::<usize>()
    }
}
