//! What a file says about one call in it.

use std::fs::File;

use super::{api, cfi::Rule, demangle};
use crate::catalog::Runtime;
use crate::collect::elf::file::Elf;
use crate::text;

/// A longer path keeps its end.
const LONGEST_PATH: usize = 200;

#[derive(Default)]
pub struct Location {
    /// The address of the call's last byte, as the file counts.
    pub address: Option<u64>,
    /// The function that it is in.
    pub function: Function,
    /// The calls that were inlined there, innermost first.
    pub inlined: Vec<Function>,
    /// The runtime's entry point that it calls, if the instruction tells.
    pub calls: Option<(String, Runtime)>,
    /// How to get to the function's caller.
    pub rule: Option<Rule>,
}

#[derive(Default)]
pub struct Function {
    pub name: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

impl Location {
    /// Reads the call whose last byte is at the file offset `offset`. Debug information is read
    /// only if there is a way to find a `debug_file`.
    pub fn read(
        file: &File,
        offset: u64,
        debug_file: Option<impl FnOnce(&Elf) -> Option<File>>,
    ) -> Option<Self> {
        let elf = Elf::parse(file).ok()?;
        let address = elf.code_address(offset)?;
        let rule = Rule::read(&elf, address);
        let calls = api::called_before(&elf, address.checked_add(1)?);
        let (mut symbol, mut lines) = (elf.symbol_covering(address), Vec::new());
        if let Some(find) = debug_file {
            lines = elf.source_lines(address);
            if lines.is_empty()
                && let Some(file) = find(&elf)
                && let Ok(debug) = Elf::parse(&file)
            {
                symbol = symbol.or_else(|| debug.symbol_covering(address));
                lines = debug.source_lines(address);
            }
        }
        let mut functions = lines.into_iter().map(|line| Function {
            name: line.inlined.map(|name| demangle::readable(&name)),
            file: (line.place.as_ref())
                .map(|(path, _)| shorten(path.as_os_str().as_encoded_bytes())),
            line: line.place.map(|(_, line)| line),
        });
        Some(Self {
            address: Some(address),
            function: Function {
                name: symbol.map(|symbol| demangle::readable(&symbol)),
                ..functions.next().unwrap_or_default()
            },
            inlined: functions.rev().collect(),
            calls,
            rule,
        })
    }

    /// About what it takes on the heap.
    pub fn bytes(&self) -> usize {
        let functions = self.inlined.iter().chain([&self.function]);
        let names = functions
            .flat_map(|function| [&function.name, &function.file])
            .flatten();
        let names = names
            .chain(self.calls.iter().map(|c| &c.0))
            .map(String::capacity);
        size_of::<Self>() + Rule::MAX_HEAP + size_of_val(&*self.inlined) + names.sum::<usize>()
    }
}

fn shorten(path: &[u8]) -> String {
    let path = text::printable(path);
    match path.len().checked_sub(LONGEST_PATH) {
        None => path,
        Some(excess) => format!("...{}", &path[path.floor_char_boundary(excess)..]),
    }
}
