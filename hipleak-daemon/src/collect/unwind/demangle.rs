//! Turns a symbol into a short, inert name.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

use crate::text;

const MAX_NAME: usize = 200;
/// The parser backtracks, and its time doubles with each nested template. At its default depth,
/// 100 bytes can take seconds. A symbol past either limit is shown as it is.
const MAX_DEPTH: u32 = 48;
const MAX_MANGLED: usize = 1024;

/// The name without parameters or return type, cut to 200 bytes with `...` after it.
pub fn readable(symbol: &[u8]) -> String {
    let mut name = Bounded::default();
    let options = DemangleOptions::new().no_params().no_return_type();
    // Rust's older scheme is also valid C++, with a hash at the end. It has no parameters.
    let rust = str::from_utf8(symbol)
        .ok()
        .filter(|symbol| symbol.starts_with('_') && symbol.len() <= MAX_MANGLED);
    let rust = rust.and_then(|symbol| rustc_demangle::try_demangle(symbol).ok());
    // The other demangler also takes bare types, and would turn a C function `f` into `float`.
    let demangled = rust.is_some_and(|rust| write!(name, "{rust:#}").is_ok())
        || symbol.starts_with(b"_Z")
            && symbol.len() <= MAX_MANGLED
            && Symbol::new_with_options(
                symbol,
                &ParseOptions::default().recursion_limit(MAX_DEPTH),
            )
            .is_ok_and(|s| s.structured_demangle(&mut name, &options).is_ok());
    let mut name = if demangled || name.is_full() {
        text::printable(name.0)
    } else {
        text::printable(symbol)
    };
    if name.len() > MAX_NAME {
        name.truncate(name.floor_char_boundary(MAX_NAME));
        name.push_str("...");
        name.shrink_to_fit();
    }
    name
}

/// Stops the demangler, as a few hundred bytes of back-references can expand to gigabytes.
#[derive(Default)]
struct Bounded(String);

impl Bounded {
    fn is_full(&self) -> bool {
        self.0.len() > MAX_NAME
    }
}

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.is_full() {
            return Err(fmt::Error);
        }
        self.0.push_str(text);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_demangled_and_inert() {
        for (symbol, name) in [
            (&b"_ZN3hip5Event6recordEPvb"[..], "hip::Event::record"),
            (
                b"_ZN4pool6Device5alloc17h0123456789abcdefE",
                "pool::Device::alloc",
            ),
            (b"_RNvNtCs1234_4pool6device5alloc", "pool::device::alloc"),
            (b"f", "f"),
            (b"_Znonsense", "_Znonsense"),
            (b"_Z3a\nbv", "_Z3a\\nbv"),
            (b"\x1b[2J\xff", "\\u{1b}[2J\\xff"),
        ] {
            assert_eq!(readable(symbol), name);
        }
    }

    #[test]
    fn nesting_that_would_take_seconds_to_parse_is_left_mangled() {
        let symbol = format!("_Z1f{}i{}", "SaI".repeat(20), "E".repeat(20));
        assert_eq!(readable(symbol.as_bytes()), symbol);
    }

    #[test]
    fn names_that_are_long_deep_or_explosive_are_cut() {
        // Each template argument is a pair of the one before.
        let doubling = ('1'..='9').chain('A'..='Y');
        let doubling = doubling.map(|n| format!("S0_IS{n}_S{n}_E"));
        let doubling = format!("_Z1fI1pIiiE{}Evv", doubling.collect::<Vec<_>>().concat());
        let deep = format!("_Z1f{}i", "P".repeat(900));
        for symbol in [doubling, deep, "\u{e9}".repeat(2000)] {
            let name = readable(symbol.as_bytes());
            assert!(
                name.len() <= MAX_NAME + 3 && name.ends_with("..."),
                "{name}"
            );
        }
    }
}
