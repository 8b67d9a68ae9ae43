//! Finds a library's version: from its content where that tells, else from its name.

use std::{collections::BTreeMap, fmt};

use iced_x86::Code;
use memchr::memmem;

use super::{
    Result,
    file::{Content, Elf, Exports},
};
use crate::catalog::Runtime;

/// Major and minor. Build numbers do not rise with time, so only these can be ordered.
pub(super) type Release = (u32, u32);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Version {
    Exact {
        release: Release,
        build: Option<u32>,
        /// As written: NVIDIA's have leading zeros.
        text: String,
    },
    AtLeast(Release),
    Unknown,
}

impl Version {
    pub fn find(elf: &Elf, exports: &Exports, file_name: &str, runtime: Runtime) -> Result<Self> {
        let named = after_so(file_name).and_then(Self::parse);
        let version = match runtime {
            Runtime::Hip => hip(elf, exports, named)?,
            Runtime::Hsa => hsa_banner(elf)?.or(named),
            // The loader's file is `.so.1.0.0` in every release.
            Runtime::OpenCl => newest_symbol_version(exports, "OPENCL_"),
            // Smaller numbers, as in `libcuda.so.1.1`, are not the driver's.
            Runtime::Cuda => named.filter(|named| named.release() >= Some((100, 0))),
        };
        Ok(version.unwrap_or(Self::Unknown))
    }

    /// Reads `7.2` or `7.2.53211` from the start of `text`.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.split(|c: char| !c.is_ascii_digit() && c != '.');
        let fields = digits.take(1).flat_map(|digits| digits.split('.'));
        let (fields, numbers): (Vec<&str>, Vec<u32>) = fields
            .take(3)
            .map_while(|field| Some((field, field.parse::<u32>().ok()?)))
            .take_while(|(field, _)| field.len() < 10)
            .unzip();
        Some(Self::Exact {
            release: (*numbers.first()?, *numbers.get(1)?),
            build: numbers.get(2).copied(),
            text: fields.join("."),
        })
    }

    pub fn release(&self) -> Option<Release> {
        match self {
            Self::Exact { release, .. } | Self::AtLeast(release) => Some(*release),
            Self::Unknown => None,
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact { text, .. } => f.write_str(text),
            Self::AtLeast((major, minor)) => write!(f, ">={major}.{minor}"),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}

fn after_so(name: &str) -> Option<&str> {
    Some(name.split_once(".so.")?.1)
}

fn newest_symbol_version(exports: &Exports, prefix: &str) -> Option<Version> {
    exports
        .names()
        .filter_map(|name| Version::parse(name.strip_prefix(prefix)?))
        .max_by_key(Version::release)
}

/// The SONAME gives the major version and the symbol versions a lower bound. The constant in the
/// code, or failing that the file name, is believed only if it agrees with both.
fn hip(elf: &Elf, exports: &Exports, named: Option<Version>) -> Result<Option<Version>> {
    let soname = elf.soname()?.unwrap_or_default();
    let major = after_so(&soname).and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
    // A symbol version can be a release ahead: HIP 7.1.0 has `hip_7.2`.
    let floor = newest_symbol_version(exports, "hip_")
        .and_then(|version| version.release())
        .filter(|symbols| major.is_none_or(|major| symbols.0 <= major))
        .map(|(major, minor)| (major, minor.saturating_sub(1)))
        .max(major.map(|major| (major, 0)));
    let Some(floor) = floor else {
        return Ok(named);
    };
    let agrees = |release: Release| release >= floor && major.is_none_or(|m| m == release.0);
    // A new major version may come without new symbols, but not two of them.
    let coded = hip_constant(elf, |release| agrees(release) && release.0 - floor.0 <= 1)?;
    Ok(coded
        .or(named.filter(|named| named.release().is_some_and(agrees)))
        .or(Some(Version::AtLeast(floor))))
}

/// `hipRuntimeGetVersion` and `hipDriverGetVersion` each store `HIP_VERSION` through a pointer.
/// It is taken if it is the only plausible constant that is stored twice.
fn hip_constant(elf: &Elf, plausible: impl Fn(Release) -> bool) -> Result<Option<Version>> {
    const MAX_STORES: usize = 256;
    let release = |value: u32| (value / 10_000_000, value / 100_000 % 100);
    let mut stores = BTreeMap::new();
    elf.scan(Content::Code, 8, |address, code| {
        for at in memchr::memchr_iter(0xc7, code) {
            let value = stored_constant(&code[at..]).filter(|&value| plausible(release(value)));
            if let Some(value) = value.filter(|_| stores.len() < MAX_STORES) {
                stores.insert(address.wrapping_add(at as u64), value);
            }
        }
    })?;
    // Most matches are the end of one instruction and the start of the next. A prefix may come first.
    stores.retain(|&address, _| {
        let code = elf
            .function_around(address)
            .and_then(|f| elf.instructions(&f));
        code.unwrap_or_default()
            .iter()
            .any(|step| step.code() == Code::Mov_rm32_imm32 && address.wrapping_sub(step.ip()) <= 1)
    });
    let mut values: Vec<u32> = stores.into_values().collect();
    values.sort_unstable();
    let mut repeated = values.chunk_by(u32::eq).filter(|run| run.len() > 1);
    let (Some(&[value, ..]), None) = (repeated.next(), repeated.next()) else {
        return Ok(None);
    };
    let ((major, minor), build) = (release(value), value % 100_000);
    Ok(Version::parse(&format!("{major}.{minor}.{build}")))
}

/// The constant of `movl $constant, (%register)`; `r12`, `rbp` and `r13` take one more byte.
fn stored_constant(code: &[u8]) -> Option<u32> {
    match code {
        [0xc7, 0..=3 | 6 | 7, rest @ ..]
        | [0xc7, 0x04, 0x24, rest @ ..]
        | [0xc7, 0x45, 0, rest @ ..] => rest.first_chunk().copied().map(u32::from_le_bytes),
        _ => None,
    }
}

/// ROCr holds its build id as a string, quotes included: `"1.18.0-local-build-unknown"`.
fn hsa_banner(elf: &Elf) -> Result<Option<Version>> {
    const LONGEST: usize = 24;
    let mut found = None;
    elf.scan(Content::Constants, LONGEST as u64, |_, piece| {
        let banners = memmem::find_iter(piece, b"\"1.").filter_map(|at| {
            let text = String::from_utf8_lossy(&piece[at + 1..piece.len().min(at + LONGEST)]);
            let (number, _) = text.split_once('-')?;
            Version::parse(number).filter(|version| {
                matches!(version, Version::Exact { build: Some(_), text, .. } if text == number)
            })
        });
        found = found.take().into_iter().chain(banners).next();
    })?;
    Ok(found)
}
