//! Lets `gimli` read a debug section a block at a time, as one can run to gigabytes.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::ops::Range;
use std::rc::Rc;

use gimli::{Error, LittleEndian, Reader, ReaderOffsetId, Result};
use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush};
use object::LittleEndian as LE;
use object::elf::{self, CompressionHeader64};
use object::read::elf::SectionHeader;

use super::{Elf, Section};

const BLOCK: usize = 16 << 10;
const BLOCKS_KEPT: usize = 8;
const LONGEST_NAME: usize = 4096;
/// The bytes that one lookup may load or inflate. To parse one counts as much as to load sixteen.
const MOST_WORK: usize = 128 << 20;
const PARSING: usize = 16;
/// What is parsed is held until the step ends, so this bounds the memory.
const MOST_IN_A_STEP: usize = 192 << 10;

/// What one lookup may still take.
pub struct Allowance {
    work: Cell<usize>,
    step: Cell<usize>,
}

impl Allowance {
    pub fn new() -> Self {
        Self {
            work: Cell::new(MOST_WORK),
            step: Cell::new(MOST_IN_A_STEP),
        }
    }

    /// Begins the next step, such as a unit's header or an entry, after one that took `work` more.
    pub fn step(&self, work: usize) -> Option<()> {
        self.step.set(MOST_IN_A_STEP);
        spend(&self.work, PARSING * work + 1).ok()
    }
}

fn spend(left: &Cell<usize>, amount: usize) -> Result<()> {
    left.set(left.get().checked_sub(amount).ok_or(Error::Io)?);
    Ok(())
}

/// A part of a section.
#[derive(Clone)]
pub struct Slice<'a> {
    source: Rc<Source<'a>>,
    range: Range<usize>,
}

struct Source<'a> {
    elf: &'a Elf<'a>,
    allowance: &'a Allowance,
    /// Where its bytes are in the file.
    stored: Range<u64>,
    inflater: Option<RefCell<Inflater>>,
    /// By number, the most recently used last.
    blocks: RefCell<Vec<(usize, Vec<u8>)>>,
}

/// A zlib stream can only be read from its start.
struct Inflater {
    state: Box<InflateState>,
    consumed: u64,
    next_block: usize,
}

impl<'a> Slice<'a> {
    /// It is empty if the section is missing, or compressed by anything but zlib.
    pub fn of(elf: &'a Elf<'a>, section: Option<&Section>, allowance: &'a Allowance) -> Self {
        let (mut start, mut size) = section.and_then(|it| it.file_range(LE)).unwrap_or_default();
        let (end, mut inflater) = (start.saturating_add(size), None);
        if section.is_some_and(|it| it.sh_flags(LE) & u64::from(elf::SHF_COMPRESSED) != 0) {
            let length = size_of::<CompressionHeader64<LE>>() as u64;
            let headers = elf.table::<CompressionHeader64<LE>>(start, length);
            let zlib =
                (headers.iter().flatten()).find(|it| it.ch_type.get(LE) == elf::ELFCOMPRESS_ZLIB);
            (start, size) = (
                start.saturating_add(length),
                zlib.map_or(0, |it| it.ch_size.get(LE)),
            );
            inflater = Some(RefCell::new(Inflater::new()));
        }
        let source = Source {
            elf,
            allowance,
            stored: start..end,
            inflater,
            blocks: RefCell::default(),
        };
        Self {
            source: Rc::new(source),
            range: 0..usize::try_from(size).unwrap_or(0),
        }
    }

    fn advance(&mut self, length: usize) -> Result<Range<usize>> {
        if length > self.len() {
            return Err(Error::UnexpectedEof(self.offset_id()));
        }
        self.range.start += length;
        Ok(self.range.start - length..self.range.start)
    }
}

impl Source<'_> {
    fn read(&self, mut at: usize, mut bytes: &mut [u8]) -> Result<()> {
        spend(&self.allowance.step, bytes.len())?;
        spend(&self.allowance.work, PARSING * bytes.len())?;
        let mut blocks = self.blocks.borrow_mut();
        while !bytes.is_empty() {
            let number = at / BLOCK;
            match blocks.iter().rposition(|block| block.0 == number) {
                Some(index) => blocks[index..].rotate_left(1),
                None => blocks.push((number, self.load(number)?)),
            }
            if blocks.len() > BLOCKS_KEPT {
                blocks.remove(0);
            }
            let rest = blocks.last().and_then(|block| block.1.get(at % BLOCK..));
            let rest = rest.filter(|rest| !rest.is_empty()).ok_or(Error::Io)?;
            let (part, later) = bytes.split_at_mut(rest.len().min(bytes.len()));
            part.copy_from_slice(&rest[..part.len()]);
            (at, bytes) = (at + part.len(), later);
        }
        Ok(())
    }

    fn load(&self, number: usize) -> Result<Vec<u8>> {
        let Some(inflater) = &self.inflater else {
            return self.stored_block((number * BLOCK) as u64);
        };
        let mut inflater = inflater.borrow_mut();
        if inflater.next_block > number {
            *inflater = Inflater::new();
        }
        let mut block = Vec::new();
        while inflater.next_block <= number {
            block = inflater.next(self)?;
        }
        Ok(block)
    }

    fn stored_block(&self, within: u64) -> Result<Vec<u8>> {
        spend(&self.allowance.work, BLOCK)?;
        let start = self.stored.start.saturating_add(within);
        let size = self.stored.end.saturating_sub(start).min(BLOCK as u64);
        self.elf.bytes(start, size).map_err(|_| Error::Io)
    }
}

impl Inflater {
    fn new() -> Self {
        Self {
            state: InflateState::new_boxed(DataFormat::Zlib),
            consumed: 0,
            next_block: 0,
        }
    }

    /// The next block, which is short where the stream ends or is damaged.
    fn next(&mut self, source: &Source) -> Result<Vec<u8>> {
        let (mut block, mut filled) = (vec![0; BLOCK], 0);
        while filled < BLOCK {
            let input = source.stored_block(self.consumed)?;
            let done = inflate(&mut self.state, &input, &mut block[filled..], MZFlush::None);
            if done.bytes_consumed + done.bytes_written == 0 {
                break;
            }
            self.consumed += done.bytes_consumed as u64;
            filled += done.bytes_written;
        }
        block.truncate(filled);
        self.next_block += 1;
        Ok(block)
    }
}

impl Reader for Slice<'_> {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.range.len()
    }

    fn empty(&mut self) {
        self.range.end = self.range.start;
    }

    fn truncate(&mut self, length: usize) -> Result<()> {
        self.range = self.advance(length)?;
        Ok(())
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.range.start - base.range.start
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.range.start as u64)
    }

    fn lookup_offset_id(&self, _: ReaderOffsetId) -> Option<usize> {
        None
    }

    fn find(&self, byte: u8) -> Result<usize> {
        let (mut rest, mut index) = (self.clone(), 0);
        while rest.read_u8()? != byte {
            index += 1;
        }
        Ok(index)
    }

    fn skip(&mut self, length: usize) -> Result<()> {
        self.advance(length).map(drop)
    }

    fn split(&mut self, length: usize) -> Result<Self> {
        let (range, source) = (self.advance(length)?, Rc::clone(&self.source));
        Ok(Self { source, range })
    }

    /// Only names are read whole, and a long one is cut.
    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.len().min(LONGEST_NAME)];
        self.source.read(self.range.start, &mut bytes)?;
        Ok(bytes.into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        let text = String::from_utf8(self.to_slice()?.into_owned());
        text.map(Cow::Owned).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.to_slice()?)
            .into_owned()
            .into())
    }

    fn read_slice(&mut self, bytes: &mut [u8]) -> Result<()> {
        let range = self.advance(bytes.len())?;
        self.source.read(range.start, bytes)
    }
}

impl fmt::Debug for Slice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.range.fmt(f)
    }
}
