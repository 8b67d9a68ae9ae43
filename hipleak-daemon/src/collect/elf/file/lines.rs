//! Finds the source line of an address, and the calls inlined around it, in DWARF.
//!
//! The `addr2line` crate indexes every unit of a file and keeps the index. This reads one unit.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use gimli::{AttributeValue, DebuggingInformationEntry, Dwarf, Reader, Unit};
use object::{LittleEndian as LE, read::elf::SectionHeader};

use super::debug_section::{Allowance, Slice};
use super::{Elf, Section, until_nul};

/// Of calls that are inlined more deeply, the outer ones are the program's own.
const DEEPEST_INLINE: usize = 6;
/// An inlined call refers to its function, and that to its declaration.
const MOST_REFERENCES: usize = 3;

type Entry<'a> = DebuggingInformationEntry<Slice<'a>>;

/// Where one function is, at an address.
#[derive(Default)]
pub struct SourceLine {
    /// The symbol or name of a function that was inlined. `None` for the outermost.
    pub inlined: Option<Vec<u8>>,
    pub place: Option<(PathBuf, u32)>,
}

impl Elf<'_> {
    /// The functions at `address`, outermost first. Empty if the file does not tell.
    pub fn source_lines(&self, address: u64) -> Vec<SourceLine> {
        let (sections, allowance) = (self.named_sections().unwrap_or_default(), Allowance::new());
        let Ok(dwarf) = Dwarf::load(|id| {
            let section = sections
                .iter()
                .find(|(name, _)| name == id.name().as_bytes());
            Ok::<_, Infallible>(Slice::of(self, section.map(|(_, it)| it), &allowance))
        });
        let lookup = Lookup {
            dwarf,
            allowance: &allowance,
            address,
        };
        lookup.lines().unwrap_or_default()
    }

    /// The name and the CRC-32 of its debug file, from `.gnu_debuglink`.
    pub fn debug_link(&self) -> Option<(PathBuf, u32)> {
        let sections = self.named_sections()?;
        let (_, link) = sections
            .iter()
            .find(|(name, _)| name == b".gnu_debuglink")?;
        let bytes = self.bytes(link.sh_offset(LE), link.sh_size(LE)).ok()?;
        let (name, checksum) = bytes.split_last_chunk()?;
        let name = Some(until_nul(name)).filter(|name| !name.contains(&b'/'))?;
        Some((
            OsStr::from_bytes(name).into(),
            u32::from_le_bytes(*checksum),
        ))
    }

    /// The CRC-32 of the file, which has `size` bytes.
    pub fn checksum(&self, size: u64) -> Option<u32> {
        let mut sum = crc32fast::Hasher::new();
        for (start, size) in super::chunks(size, 0) {
            sum.update(&self.bytes(start, size).ok()?);
        }
        Some(sum.finalize())
    }

    fn named_sections(&self) -> Option<Vec<(Vec<u8>, Section)>> {
        const LONGEST_NAME: usize = 32;
        let sections = self.sections().ok()?;
        let table = sections.get(usize::from(self.header.e_shstrndx.get(LE)))?;
        let strings = self.bytes(table.sh_offset(LE), table.sh_size(LE)).ok()?;
        let named = sections.into_iter().filter_map(|section| {
            let rest = strings.get(section.sh_name(LE) as usize..)?;
            Some((
                until_nul(rest.get(..LONGEST_NAME).unwrap_or(rest)).to_vec(),
                section,
            ))
        });
        Some(named.collect())
    }
}

struct Lookup<'a> {
    dwarf: Dwarf<Slice<'a>>,
    allowance: &'a Allowance,
    address: u64,
}

impl<'a> Lookup<'a> {
    /// All or nothing: a line is another function's unless the inlined calls are known too.
    fn lines(&self) -> Option<Vec<SourceLine>> {
        let unit = self.indexed_unit().or_else(|| self.search_units())?;
        let (mut lines, mut inlined) = (Vec::new(), None);
        for call in self.inlined_calls(&unit)? {
            let file = match call.attr_value(gimli::DW_AT_call_file) {
                Some(AttributeValue::FileIndex(index)) => Some(index),
                _ => None,
            };
            let line = call
                .attr(gimli::DW_AT_call_line)
                .and_then(gimli::Attribute::udata_value);
            let place = file.zip(line).and_then(|at| self.place(&unit, at));
            lines.push(SourceLine { inlined, place });
            inlined = self.name(&unit, &call, MOST_REFERENCES);
            if inlined.is_none() || lines.len() > DEEPEST_INLINE {
                return Some(lines);
            }
        }
        let place = self.row(&unit).and_then(|at| self.place(&unit, at));
        lines.push(SourceLine { inlined, place });
        Some(lines)
    }

    fn indexed_unit(&self) -> Option<Unit<Slice<'a>>> {
        let mut headers = self.dwarf.debug_aranges.headers();
        while let Some(header) = headers.next().ok()? {
            let mut entries = header.entries();
            while let Some(entry) = self.allowance.step(0).and(entries.next().ok())? {
                if self.is_in(entry.range()) {
                    let header = self.dwarf.unit_header(header.debug_info_offset());
                    return self.dwarf.unit(header.ok()?).ok();
                }
            }
        }
        None
    }

    /// Clang writes no index.
    fn search_units(&self) -> Option<Unit<Slice<'a>>> {
        let mut headers = self.dwarf.units();
        while let Some(header) = self.allowance.step(0).and(headers.next().ok())? {
            if let Ok(unit) = self.dwarf.unit(header)
                && let Ok(root) = unit.entry(unit.header.root_offset())
                && self.is_in_entry(&unit, &root)
            {
                return Some(unit);
            }
        }
        None
    }

    /// Outermost first, and no more than are shown.
    fn inlined_calls(&self, unit: &Unit<Slice<'a>>) -> Option<Vec<Entry<'a>>> {
        let (mut entries, mut calls) = (unit.entries(), Vec::new());
        // The depth of the innermost function so far.
        let mut within = None;
        while let Some(entry) = entries.next_dfs().ok()? {
            self.allowance.step(entry.attrs().len())?;
            if within.is_some_and(|depth| entry.depth() <= depth) || calls.len() > DEEPEST_INLINE {
                break;
            }
            let wanted = within.map_or(gimli::DW_TAG_subprogram, |_| {
                gimli::DW_TAG_inlined_subroutine
            });
            if entry.tag() == wanted && self.is_in_entry(unit, entry) {
                calls.extend(within.map(|_| entry.clone()));
                within = Some(entry.depth());
            }
        }
        Some(calls)
    }

    /// The file's number and the line, by the unit's line table.
    fn row(&self, unit: &Unit<Slice<'a>>) -> Option<(u64, u64)> {
        let mut rows = unit.line_program.clone()?.rows();
        let (files, mut start, mut before) = (rows.header().file_names().len(), None, None);
        while let Some((header, row)) = self.allowance.step(0).and(rows.next_row().ok())? {
            // No compiler defines files as it goes, and that would take memory without end.
            if header.file_names().len() > files {
                return None;
            }
            let (begin, end) = (*start.get_or_insert(row.address()), row.address());
            if self.is_in(gimli::Range { begin, end }) {
                return before;
            }
            before = row.line().map(|line| (row.file_index(), line.get()));
            start = start.filter(|_| !row.end_sequence());
        }
        None
    }

    fn place(&self, unit: &Unit<Slice<'a>>, (file, line): (u64, u64)) -> Option<(PathBuf, u32)> {
        let header = unit.line_program.as_ref()?.header();
        let file = header.file(file)?;
        // The first folder is the compiler's own, and an absolute part replaces those before it.
        let folder = file
            .directory(header)
            .filter(|_| file.directory_index() != 0);
        let folder = folder.and_then(|folder| self.dwarf.attr_string(unit, folder).ok());
        let name = self.dwarf.attr_string(unit, file.path_name()).ok()?;
        let mut path = PathBuf::new();
        for part in unit.comp_dir.iter().chain(&folder).chain([&name]) {
            path.push(OsStr::from_bytes(&part.to_slice().ok()?));
        }
        Some((path, u32::try_from(line).ok().filter(|&line| line > 0)?))
    }

    fn name(
        &self,
        unit: &Unit<Slice<'a>>,
        entry: &Entry<'a>,
        references: usize,
    ) -> Option<Vec<u8>> {
        let text = |attribute| {
            let text = self
                .dwarf
                .attr_string(unit, entry.attr_value(attribute)?)
                .ok()?;
            Some(text.to_slice().ok()?.into_owned())
        };
        let elsewhere = || {
            let origin = entry.attr_value(gimli::DW_AT_abstract_origin);
            let left = references.checked_sub(1)?;
            match origin.or_else(|| entry.attr_value(gimli::DW_AT_specification))? {
                AttributeValue::UnitRef(at) => self.name(unit, &unit.entry(at).ok()?, left),
                AttributeValue::DebugInfoRef(at) => {
                    let mut headers = self.dwarf.units();
                    let next = || self.allowance.step(0).and(headers.next().ok()?);
                    let (at, header) = std::iter::from_fn(next)
                        .find_map(|header| Some((at.to_unit_offset(&header)?, header)))?;
                    let unit = self.dwarf.unit(header).ok()?;
                    self.name(&unit, &unit.entry(at).ok()?, left)
                }
                _ => None,
            }
        };
        text(gimli::DW_AT_linkage_name)
            .or_else(|| text(gimli::DW_AT_name))
            .or_else(elsewhere)
    }

    /// A linker leaves the functions that it has discarded at address zero or one.
    fn is_in(&self, range: gimli::Range) -> bool {
        range.begin > 1 && (range.begin..range.end).contains(&self.address)
    }

    fn is_in_entry(&self, unit: &Unit<Slice<'a>>, entry: &Entry<'a>) -> bool {
        // gimli adds the size to the start unchecked, and a damaged entry may have several of each.
        let values = |name| {
            let named = entry.attrs().iter().filter(move |it| it.name() == name);
            named.map(gimli::Attribute::value)
        };
        let starts = values(gimli::DW_AT_low_pc)
            .filter_map(|start| self.dwarf.attr_address(unit, start).ok()?);
        let sizes = values(gimli::DW_AT_high_pc).filter_map(|size| size.udata_value());
        let overflows = (starts.max().zip(sizes.max()))
            .is_some_and(|(start, size)| start.checked_add(size).is_none());
        !overflows
            && self.dwarf.die_ranges(unit, entry).is_ok_and(|mut ranges| {
                let next = || self.allowance.step(0).and(ranges.next().ok()?);
                std::iter::from_fn(next).any(|range| self.is_in(range))
            })
    }
}
