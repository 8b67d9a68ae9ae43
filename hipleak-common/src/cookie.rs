//! The 64 bits that tell a generic program which probe it runs for.

/// What is particular to one probe in one file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cookie {
    /// The index of its [`Rule`](crate::Rule).
    pub rule: u32,
    /// Rises with every attachment. A file can be attached twice, through two overlay mounts.
    pub attachment: u32,
    /// What one call costs the caller, in units of [`Cookie::COST_UNIT_NS`].
    pub cost: u32,
    /// Whether the return is probed too.
    pub probes_return: bool,
    /// For a probe on an internal function: how many pages of the library's code lie below the
    /// probe's page. Calls from the library itself do not count.
    pub own_pages_below: u32,
    /// How many pages that code has in all; zero for a probe on an export.
    pub own_pages: u32,
}

const RULE: Field = Field { shift: 0, bits: 9 };
const COST: Field = RULE.next(8);
const PROBES_RETURN: Field = COST.next(1);
const OWN_PAGES_BELOW: Field = PROBES_RETURN.next(10);
const OWN_PAGES: Field = OWN_PAGES_BELOW.next(10);
const ATTACHMENT: Field = OWN_PAGES.next(26);

impl Cookie {
    /// How many rules a cookie can tell apart.
    pub const RULES: usize = 1 << RULE.bits;
    /// The unit of [`Cookie::cost`].
    pub const COST_UNIT_NS: u32 = 128;
    /// The highest [`Cookie::cost`].
    pub const MAX_COST: u32 = COST.max();
    /// The highest [`Cookie::own_pages`].
    pub const MAX_OWN_PAGES: u32 = OWN_PAGES.max();

    /// The form that the kernel keeps.
    pub const fn pack(self) -> u64 {
        RULE.put(self.rule)
            | COST.put(self.cost)
            | PROBES_RETURN.put(self.probes_return as u32)
            | OWN_PAGES_BELOW.put(self.own_pages_below)
            | OWN_PAGES.put(self.own_pages)
            | ATTACHMENT.put(self.attachment)
    }

    /// The reverse of [`Cookie::pack`].
    #[inline]
    pub const fn unpack(bits: u64) -> Self {
        Self {
            rule: RULE.get(bits),
            cost: COST.get(bits),
            probes_return: PROBES_RETURN.get(bits) != 0,
            own_pages_below: OWN_PAGES_BELOW.get(bits),
            own_pages: OWN_PAGES.get(bits),
            attachment: ATTACHMENT.get(bits),
        }
    }

    /// Whether a call to the probe at `probe` came from the probed library itself.
    #[inline]
    pub const fn is_own_call(self, probe: u64, return_address: u64) -> bool {
        let first_page = (probe >> 12).wrapping_sub(self.own_pages_below as u64);
        (return_address >> 12).wrapping_sub(first_page) < self.own_pages as u64
    }
}

#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    bits: u32,
}

impl Field {
    const fn next(self, bits: u32) -> Self {
        Self {
            shift: self.shift + self.bits,
            bits,
        }
    }

    const fn max(self) -> u32 {
        (1 << self.bits) - 1
    }

    const fn put(self, value: u32) -> u64 {
        ((value & self.max()) as u64) << self.shift
    }

    #[inline]
    #[expect(
        clippy::cast_possible_truncation,
        reason = "the mask keeps fewer than 32 bits"
    )]
    const fn get(self, bits: u64) -> u32 {
        (bits >> self.shift) as u32 & self.max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_fill_the_cookie_without_overlap() {
        assert_eq!(Cookie::unpack(u64::MAX).pack(), u64::MAX);
        let cookie = Cookie {
            rule: 300,
            attachment: 1 << 25,
            cost: 7,
            probes_return: true,
            own_pages_below: 5,
            own_pages: 900,
        };
        assert_eq!(Cookie::unpack(cookie.pack()), cookie);
    }

    #[test]
    fn only_the_librarys_pages_are_its_own() {
        let cookie = Cookie {
            own_pages_below: 2,
            own_pages: 4,
            ..Cookie::default()
        };
        let own = [0x7fff, 0x8000, 0xbfff, 0xc000].map(|caller| cookie.is_own_call(0xa123, caller));
        assert_eq!(own, [false, true, true, false]);
        assert!(!Cookie::default().is_own_call(0xa123, 0xa124));
    }
}
