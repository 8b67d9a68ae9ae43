//! Reads JSON as UTF-8, however a shell or an editor saved it.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};
use std::iter;

use anyhow::bail;

/// Drops a byte order mark, and converts UTF-16, which PowerShell's `>` writes.
pub fn to_utf8<'a>(mut input: impl Read + 'a) -> anyhow::Result<Box<dyn Read + 'a>> {
    let mut head = Vec::new();
    input.by_ref().take(3).read_to_end(&mut head)?;
    let rest = |mark: usize| Cursor::new(head[mark..].to_vec()).chain(input);
    let utf16 = |source, unit| Box::new(Utf16::new(source, unit));
    Ok(match head[..] {
        [0x1f, 0x8b, ..] => bail!("it is compressed; pipe it through zcat"),
        [0xef, 0xbb, 0xbf] => Box::new(rest(3)),
        [0xff, 0xfe, ..] => utf16(rest(2), u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(rest(2), u16::from_be_bytes),
        [_, 0, ..] => utf16(rest(0), u16::from_le_bytes),
        [0, _, ..] => utf16(rest(0), u16::from_be_bytes),
        _ => Box::new(rest(0)),
    })
}

struct Utf16<R> {
    source: BufReader<R>,
    unit: fn([u8; 2]) -> u16,
    /// Text that is converted but not yet read.
    pending: Cursor<Vec<u8>>,
}

impl<R: Read> Utf16<R> {
    fn new(source: R, unit: fn([u8; 2]) -> u16) -> Self {
        Self {
            source: BufReader::new(source),
            unit,
            pending: Cursor::default(),
        }
    }
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.pending.fill_buf()?.is_empty() && !self.source.fill_buf()?.is_empty() {
            let units = iter::from_fn(|| {
                let mut pair = [0; 2];
                self.source.read_exact(&mut pair).ok()?;
                Some((self.unit)(pair))
            });
            let text: Result<String, _> = char::decode_utf16(units).take(4096).collect();
            let text = text.map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
            self.pending = Cursor::new(text.into_bytes());
        }
        self.pending.read(buffer)
    }
}
