//! A copy of what a code object says of itself: names and lines, and no constants or bytecode.

use hipleak_common::{Code, Memory, PythonFrame, PythonLayout, Scratch, Span};

use super::lines::line_at;
use super::versions::{LineFormat, Version};
use crate::model::Frame;
use crate::text;

/// In characters. `PATH_MAX` is no more.
const LONGEST_NAME: u64 = 4096;
/// In bytes. That is a function or a module body of some 20,000 lines.
const LONGEST_TABLE: u64 = 512 << 10;

/// A Python function, or the body of a module or class.
pub struct Function {
    version: Version,
    name: String,
    file: String,
    first_line: u32,
    /// The offset of its first instruction after those that set a frame up.
    start: u32,
    lines: Vec<u8>,
}

impl Function {
    /// `None` unless the code object is still the one that `frame` ran.
    pub fn read(memory: &impl Memory, version: Version, frame: PythonFrame) -> Option<Self> {
        let layout = &version.layout;
        let code = Code::read(memory, layout, frame.code);
        let copies = Copies([
            Contents::read(memory, code.name, LONGEST_NAME)?,
            Contents::read(memory, code.file, LONGEST_NAME)?,
            Contents::read(memory, code.lines, LONGEST_TABLE)?,
        ]);
        // The process runs on, so check the very bytes that will be used.
        let whole = code.fingerprint(&copies, &mut Scratch::default());
        if ![whole, code.fingerprint_of_addresses()].contains(&frame.fingerprint) {
            return None;
        }
        let start = match layout.code_first_traceable {
            PythonLayout::ABSENT => 0,
            field => memory.field::<u32>(frame.code, field).saturating_mul(2),
        };
        let Copies([name, file, lines]) = copies;
        Some(Self {
            version,
            name: name.text()?,
            file: file.text()?,
            first_line: code.first_line,
            start,
            lines: lines.bytes,
        })
    }

    /// `None` for a frame that has not begun, such as the interpreter's own shims, which Python's
    /// tracebacks leave out too.
    pub fn frame(&self, frame: PythonFrame) -> Option<Frame> {
        let (layout, format) = (self.version.layout, self.version.lines);
        let position = u64::from(frame.position);
        let offset = match format {
            LineFormat::Increments => position,
            LineFormat::Ranges => position * 2,
            LineFormat::Locations => {
                position.wrapping_sub(frame.code.wrapping_add(layout.code_size.into()))
            }
        };
        let offset = u32::try_from(offset & 0xffff_ffff).ok()?;
        (offset.cast_signed() >= 0 && offset >= self.start).then(|| Frame {
            function: Some(self.name.clone()),
            file: Some(self.file.clone()),
            line: line_at(format, &self.lines, self.first_line, offset),
            ..super::unnamed_frame()
        })
    }

    /// About what it takes on the heap.
    pub(super) fn bytes(&self) -> usize {
        self.name.capacity() + self.file.capacity() + self.lines.capacity()
    }
}

struct Contents {
    span: Span,
    bytes: Vec<u8>,
}

impl Contents {
    fn read(memory: &impl Memory, span: Span, longest: u64) -> Option<Self> {
        if !matches!(span.width, 1 | 2 | 4) || span.size > longest * span.width {
            return None;
        }
        let mut bytes = vec![0; span.size.try_into().ok()?];
        let is_read = memory.read(span.address, &mut bytes) == 0;
        is_read.then_some(Self { span, bytes })
    }

    fn text(&self) -> Option<String> {
        let mut text = Vec::with_capacity(self.bytes.len());
        for unit in self.bytes.chunks_exact(self.span.width.try_into().ok()?) {
            let point = (unit.iter().rev()).fold(0, |point, &byte| point << 8 | u32::from(byte));
            match (point, char::from_u32(point)) {
                // How Python holds the bytes of a path that are not UTF-8.
                (0xdc80..=0xdcff, _) => text.push(unit[0]),
                (_, c) => {
                    let c = c.unwrap_or(char::REPLACEMENT_CHARACTER);
                    text.extend(c.encode_utf8(&mut [0; 4]).bytes());
                }
            }
        }
        Some(text::printable(text))
    }
}

struct Copies([Contents; 3]);

impl Memory for Copies {
    fn read(&self, address: u64, bytes: &mut [u8]) -> i64 {
        let found = self.0.iter().find_map(|copy| {
            let start = usize::try_from(address.checked_sub(copy.span.address)?).ok()?;
            copy.bytes.get(start..)?.get(..bytes.len())
        });
        copy_or_zero(found, bytes)
    }
}

pub(super) fn copy_or_zero(found: Option<&[u8]>, bytes: &mut [u8]) -> i64 {
    match found {
        Some(found) => bytes.copy_from_slice(found),
        None => bytes.fill(0),
    }
    -i64::from(found.is_none())
}
