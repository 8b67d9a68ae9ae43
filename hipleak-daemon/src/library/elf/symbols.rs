//! Symbol tables.

use std::ops::Range;

use object::{
    LittleEndian as LE,
    elf::{self, Sym64, Versym},
    read::elf::{SectionHeader, Sym},
};

use super::{Elf, LibraryError, Result, Section, until_nul};

type Symbol = Sym64<LE>;

const MAX_EXPORTS: usize = 16_384;
/// No entry point has a longer name.
const MAX_EXPORT_NAME: usize = 128;

/// A runtime's dynamic symbols, which are few enough to hold.
pub struct Exports {
    symbols: Vec<Symbol>,
    versions: Vec<Versym<LE>>,
    strings: Vec<u8>,
}

impl Exports {
    pub fn read(elf: &Elf) -> Result<Self> {
        let sections = elf.sections()?;
        let of_type = |kind| sections.iter().find(|section| section.sh_type(LE) == kind);
        let symbols = of_type(elf::SHT_DYNSYM).ok_or(LibraryError::Damaged("no symbol table"))?;
        let strings = linked(&sections, symbols)?;
        let exports = Self {
            symbols: elf.table(symbols.sh_offset(LE), symbols.sh_size(LE))?,
            versions: match of_type(elf::SHT_GNU_VERSYM) {
                Some(versions) => elf.table(versions.sh_offset(LE), versions.sh_size(LE))?,
                None => Vec::new(),
            },
            strings: elf.bytes(strings.sh_offset(LE), strings.sh_size(LE))?,
        };
        if exports.symbols.len() > MAX_EXPORTS {
            return Err(LibraryError::TooLarge("16,384 dynamic symbols"));
        }
        Ok(exports)
    }

    /// The functions that a program linked today would bind to, with their addresses.
    pub fn functions(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        self.symbols.iter().enumerate().filter_map(|(at, symbol)| {
            let version = self.versions.get(at).map_or(0, |version| version.0.get(LE));
            if symbol.st_bind() == elf::STB_LOCAL || version & elf::VERSYM_HIDDEN != 0 {
                return None;
            }
            let rest = self.strings.get(symbol.st_name(LE) as usize..)?;
            let name = until_nul(rest.get(..MAX_EXPORT_NAME).unwrap_or(rest));
            Some((str::from_utf8(name).ok()?, code_of(symbol)?))
        })
    }

    /// Every name in the string table, those of symbol versions included.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let names = self.strings.split(|&byte| byte == 0);
        names.filter_map(|name| str::from_utf8(name).ok())
    }
}

/// The addresses of the function that a symbol defines.
fn code_of(symbol: &Symbol) -> Option<Range<u64>> {
    let start = symbol.st_value(LE);
    let end = start.checked_add(symbol.st_size(LE))?;
    (symbol.st_type() == elf::STT_FUNC && !symbol.is_undefined(LE)).then_some(start..end)
}

fn linked<'a>(sections: &'a [Section], section: &Section) -> Result<&'a Section> {
    sections
        .get(section.sh_link(LE) as usize)
        .ok_or(LibraryError::Damaged("a section links to no section"))
}
