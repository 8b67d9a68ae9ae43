//! Turns a symbol into a short, inert name.

use std::fmt;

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
    // The demangler also takes bare types, and would turn a C function `f` into `float`.
    let demangled = symbol.starts_with(b"_Z")
        && symbol.len() <= MAX_MANGLED
        && Symbol::new_with_options(symbol, &ParseOptions::default().recursion_limit(MAX_DEPTH))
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

impl fmt::Write for Bounded {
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
