//! Decodes a code object's table of lines. CPython describes the formats in `lnotab_notes.txt` and
//! `InternalDocs/code_objects.md`.

use super::versions::LineFormat;

/// The line of the instruction that is `offset` bytes into the bytecode, if it has one.
pub fn line_at(format: LineFormat, table: &[u8], first_line: u32, offset: u32) -> Option<u32> {
    let offset = u64::from(offset);
    let delta = match format {
        LineFormat::Increments => Some(in_increments(table, offset)),
        LineFormat::Ranges => in_ranges(table, offset),
        LineFormat::Locations => in_locations(table, offset),
    };
    let line = u32::try_from(i64::from(first_line) + delta?).ok()?;
    (line != 0).then_some(line)
}

fn pairs(table: &[u8]) -> impl Iterator<Item = (u64, i8)> {
    let (pairs, _) = table.as_chunks();
    pairs
        .iter()
        .map(|&[bytes, lines]| (bytes.into(), lines.cast_signed()))
}

fn in_increments(table: &[u8], offset: u64) -> i64 {
    let mut start = 0;
    pairs(table)
        .map_while(|(bytes, lines)| {
            start += bytes;
            (start <= offset).then_some(i64::from(lines))
        })
        .sum()
}

fn in_ranges(table: &[u8], offset: u64) -> Option<i64> {
    const NO_LINE: i8 = -128;
    let (mut end, mut delta) = (0, 0);
    for (bytes, lines) in pairs(table) {
        end += bytes;
        if lines != NO_LINE {
            delta += i64::from(lines);
        }
        if offset < end {
            return (lines != NO_LINE).then_some(delta);
        }
    }
    None
}

fn in_locations(table: &[u8], offset: u64) -> Option<i64> {
    const NO_LOCATION: u8 = 15;
    let (mut end, mut delta) = (0, 0);
    // Only an entry's first byte has its top bit set.
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let (form, instructions) = (entry[0] >> 3 & 15, (entry[0] & 7) + 1);
        end += 2 * u64::from(instructions);
        delta += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..])?,
            _ => 0,
        };
        if offset < end {
            return (form != NO_LOCATION).then_some(delta);
        }
    }
    None
}

/// Six bits to a byte, the lowest first; the lowest bit of all is the sign.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let last = bytes.iter().take(6).position(|byte| byte & 64 == 0)?;
    let digits = bytes[..=last].iter().rev();
    let value = digits.fold(0, |value, byte| value << 6 | i64::from(byte & 63));
    Some(if value & 1 == 0 {
        value >> 1
    } else {
        -(value >> 1)
    })
}
