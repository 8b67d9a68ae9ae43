//! Walks a thread's CPython frames. The probes do this at the moment of a call.
//!
//! The walk needs to know nothing of the process, so it works from a process's first call and in
//! a forked child: it finds the thread's state among its thread-specific data, and tells the
//! version by the shape of the type of code objects. The daemon confirms that version from the
//! interpreter's file before it names a frame.
#![expect(clippy::inline_always, reason = "BPF calls pass at most five scalars")]

use bytemuck::{Pod, Zeroable, bytes_of_mut, cast_slice_mut};

/// How many frames are taken, innermost first. From 3.12, each call from C takes one more.
pub const PYTHON_FRAMES: usize = 128;
/// How many layouts the probes have room for.
pub const PYTHON_LAYOUTS: u32 = 8;

/// Where one version of CPython keeps what is read. Offsets and sizes are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PythonLayout {
    /// The version after `3.`; zero for no layout.
    pub minor: u16,
    /// `PyThreadState.thread_id`
    pub thread_id: u16,
    /// `PyThreadState.frame`, `cframe` or `current_frame`
    pub thread_frame: u16,
    /// `_PyCFrame.current_frame`, or [`Self::ABSENT`]
    pub cframe_frame: u16,
    /// A frame's `f_back` or `previous`
    pub frame_previous: u16,
    /// A frame's `f_code` or `f_executable`
    pub frame_code: u16,
    /// A frame's `f_lasti`, `prev_instr` or `instr_ptr`
    pub frame_position: u16,
    /// `PyCode_Type.tp_basicsize`. From 3.11, the bytecode begins there.
    pub code_size: u16,
    /// `PyCode_Type.tp_flags & Py_TPFLAGS_IMMUTABLETYPE`, which tells 3.10 from 3.9.
    pub code_immutable: u16,
    /// `PyCodeObject.co_firstlineno`
    pub code_first_line: u16,
    /// `PyCodeObject.co_filename`
    pub code_file: u16,
    /// `PyCodeObject.co_name` or `co_qualname`
    pub code_name: u16,
    /// `PyCodeObject.co_lnotab` or `co_linetable`
    pub code_lines: u16,
    /// `PyCodeObject._co_firsttraceable`, or [`Self::ABSENT`]
    pub code_first_traceable: u16,
    /// The size of `PyASCIIObject`.
    pub ascii_size: u16,
    /// The size of `PyCompactUnicodeObject`.
    pub unicode_size: u16,
}

impl PythonLayout {
    /// Stands for a field that the version lacks.
    pub const ABSENT: u16 = u16::MAX;
    /// `Py_TPFLAGS_IMMUTABLETYPE`
    pub const IMMUTABLE: u16 = 1 << 8;
}

// What is the same in every version.
const OBJECT_TYPE: u16 = 8;
const OBJECT_LENGTH: u16 = 16;
const TYPE_NAME: u16 = 24;
const TYPE_SIZE: u16 = 32;
const TYPE_FLAGS: u16 = 168;
const BYTES_DATA: u64 = 32;
/// From 3.14, a reference from a frame has flags in its low bits.
const TAG_BITS: u64 = 3;

/// glibc's `pthread.specific`: pointers to blocks of (sequence number, value).
const PTHREAD_SPECIFIC: u16 = 0x510;
const KEYS_PER_BLOCK: u16 = 32;

/// A thread's Python stack, without any names.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PythonStack {
    /// The [`PythonLayout::minor`] that fitted.
    pub minor: u32,
    /// How many of `frames` are filled.
    pub depth: u32,
    /// Innermost first.
    pub frames: [PythonFrame; PYTHON_FRAMES],
}

/// One frame of a [`PythonStack`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PythonFrame {
    /// The address of its code object; zero for a frame that has none.
    pub code: u64,
    /// The low half of [`PythonLayout::frame_position`].
    pub position: u32,
    /// The [`Code::fingerprint`], since another object may take that address later.
    pub fingerprint: u32,
}

/// A process's memory, which is untrusted.
pub trait Memory {
    /// Fills `bytes` from `address`. If that fails, it zeroes them and returns false.
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool;

    /// A field of an object, or zero.
    #[inline(always)]
    fn field<T: Pod>(&self, object: u64, offset: u16) -> T {
        let mut value = T::zeroed();
        self.read(object.wrapping_add(offset.into()), bytes_of_mut(&mut value));
        value
    }
}

/// Room for the bytes that go into a fingerprint. A probe's own stack is too small for it.
pub type Scratch = [u64; 32];

impl PythonStack {
    /// Takes the stack of the thread whose `pthread_t` is `thread`. It is empty if the thread runs
    /// no Python of one of the `layouts`, or if its frames form a loop.
    #[inline(always)]
    pub fn capture<'a>(
        &mut self,
        memory: &impl Memory,
        thread: u64,
        layouts: impl Fn(u32) -> Option<&'a PythonLayout>,
        scratch: &mut Scratch,
    ) {
        (self.minor, self.depth) = (0, 0);
        let Some((layout, mut frame, code_type)) = innermost_frame(memory, thread, layouts) else {
            return;
        };
        self.minor = layout.minor.into();
        let mut visited = 0;
        for (depth, slot) in (1_u32..).zip(&mut self.frames) {
            if frame == visited {
                self.depth = 0;
                return;
            }
            // Brent's way to find a loop.
            if depth.is_power_of_two() {
                visited = frame;
            }
            let code = code_of(memory, layout, frame);
            *slot = if memory.field::<u64>(code, OBJECT_TYPE) == code_type {
                PythonFrame {
                    code,
                    position: memory.field(frame, layout.frame_position),
                    fingerprint: Code::read(memory, layout, code).fingerprint(memory, scratch),
                }
            } else {
                PythonFrame::zeroed()
            };
            self.depth = depth;
            frame = memory.field(frame, layout.frame_previous);
            if frame == 0 {
                return;
            }
        }
    }
}

/// The layout that fits the thread, its innermost frame, and the address of `PyCode_Type`.
///
/// CPython keeps each thread's state under a pthread key, whether or not the thread holds the GIL.
#[inline(always)]
fn innermost_frame<'a>(
    memory: &impl Memory,
    thread: u64,
    layouts: impl Fn(u32) -> Option<&'a PythonLayout>,
) -> Option<(&'a PythonLayout, u64, u64)> {
    let keys: u64 = memory.field(thread, PTHREAD_SPECIFIC);
    // glibc keeps the first block within the thread's descriptor.
    if keys.wrapping_sub(thread) >= PTHREAD_SPECIFIC.into() {
        return None;
    }
    for key in 0..KEYS_PER_BLOCK {
        let state: u64 = memory.field(keys, key * 16 + 8);
        // Some libraries keep numbers there, and a read that faults is slow.
        if state < 4096 {
            continue;
        }
        for index in 0..PYTHON_LAYOUTS {
            let layout = layouts(index)?;
            if layout.minor != 0
                && let Some((frame, code_type)) = fit(memory, layout, thread, state)
            {
                return Some((layout, frame, code_type));
            }
        }
    }
    None
}

#[inline(always)]
fn fit(memory: &impl Memory, layout: &PythonLayout, thread: u64, state: u64) -> Option<(u64, u64)> {
    if memory.field::<u64>(state, layout.thread_id) != thread {
        return None;
    }
    let mut frame = memory.field(state, layout.thread_frame);
    if layout.cframe_frame != PythonLayout::ABSENT {
        frame = memory.field(frame, layout.cframe_frame);
    }
    // Under another version's layout, this is some counter.
    if frame < 1 << 16 {
        return None;
    }
    let code_type = memory.field(code_of(memory, layout, frame), OBJECT_TYPE);
    let fits = memory.field::<u64>(code_type, TYPE_SIZE) == layout.code_size.into()
        && memory.field::<u16>(code_type, TYPE_FLAGS) & PythonLayout::IMMUTABLE
            == layout.code_immutable
        && memory.field::<u32>(memory.field(code_type, TYPE_NAME), 0)
            == u32::from_le_bytes(*b"code");
    fits.then_some((frame, code_type))
}

#[inline(always)]
fn code_of(memory: &impl Memory, layout: &PythonLayout, frame: u64) -> u64 {
    memory.field::<u64>(frame, layout.frame_code) & !TAG_BITS
}

/// Where a code object keeps its name, its file's name and its table of lines.
#[derive(Clone, Copy, Debug)]
pub struct Code {
    /// Its first line.
    pub first_line: u32,
    /// A digest of that line and of the addresses of the three objects below.
    identity: u64,
    /// Its name.
    pub name: Span,
    /// Its file's name.
    pub file: Span,
    /// Its table of lines.
    pub lines: Span,
}

/// The contents of a `str` or a `bytes`.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// Where they begin.
    pub address: u64,
    /// Their size in bytes.
    pub size: u64,
    /// The size of one character; zero if the object cannot be read.
    pub width: u64,
}

impl Code {
    /// Reads the code object at `address`.
    #[inline(always)]
    pub fn read(memory: &impl Memory, layout: &PythonLayout, address: u64) -> Self {
        let first_line: u32 = memory.field(address, layout.code_first_line);
        let name = memory.field(address, layout.code_name);
        let file = memory.field(address, layout.code_file);
        let lines = memory.field(address, layout.code_lines);
        Self {
            first_line,
            identity: mix(mix(mix(first_line.into(), name), file), lines),
            name: Span::of_str(memory, layout, name),
            file: Span::of_str(memory, layout, file),
            lines: Span::of_bytes(memory, lines),
        }
    }

    /// Tells this object from one that takes its place, as happens at once in a loop of `exec`.
    ///
    /// It covers the three spans' addresses and sizes, the last 64 bytes of the name, the last 128
    /// of the file's name and the first 256 of the table. A probe cannot read a page that swap or
    /// NUMA balancing has unmapped; such a page is not a new object's, so the addresses will do.
    #[inline(always)]
    pub fn fingerprint(&self, memory: &impl Memory, scratch: &mut Scratch) -> u32 {
        let (name, file, lines) = (self.name.tail(64), self.file.tail(128), self.lines);
        let digest = mix(
            mix(mix(self.identity, self.name.size), self.file.size),
            lines.size,
        );
        let digest = name
            .digest(memory, &mut scratch[..8], digest)
            .and_then(|digest| file.digest(memory, &mut scratch[..16], digest))
            .and_then(|digest| lines.digest(memory, scratch, digest));
        digest.map_or(self.fingerprint_of_addresses(), high_half)
    }

    /// The fingerprint where the spans cannot be read.
    #[inline(always)]
    pub fn fingerprint_of_addresses(&self) -> u32 {
        high_half(self.identity)
    }
}

impl Span {
    #[inline(always)]
    fn of_str(memory: &impl Memory, layout: &PythonLayout, object: u64) -> Self {
        let [length, _hash, state]: [u64; 3] = memory.field(object, OBJECT_LENGTH);
        // No branches, which a verifier would follow for each frame.
        let (kind, compact, ascii) = (state >> 2 & 7, state >> 5 & 1, state >> 6 & 1);
        let (short, long) = (u64::from(layout.ascii_size), u64::from(layout.unicode_size));
        let header = long.wrapping_sub(long.wrapping_sub(short).wrapping_mul(ascii));
        Self {
            address: object.wrapping_add(header),
            size: length.wrapping_mul(kind),
            width: kind * compact,
        }
    }

    #[inline(always)]
    fn of_bytes(memory: &impl Memory, object: u64) -> Self {
        let [kind, size]: [u64; 2] = memory.field(object, OBJECT_TYPE);
        Self {
            address: object.wrapping_add(BYTES_DATA),
            size,
            width: (kind != 0).into(),
        }
    }

    #[inline(always)]
    fn tail(self, most: u64) -> Self {
        let size = self.size.min(most);
        Self {
            address: self.address.wrapping_add(self.size - size),
            size,
            ..self
        }
    }

    /// Adds as much of the span to a digest as fits `words`.
    #[inline(always)]
    fn digest(self, memory: &impl Memory, words: &mut [u64], digest: u64) -> Option<u64> {
        words.fill(0);
        let bytes: &mut [u8] = cast_slice_mut(words);
        // Opaque, so that the verifier sees the very register that was checked used as the size.
        let size = core::hint::black_box(usize::try_from(self.size).ok()?).min(bytes.len());
        (self.width != 0 && memory.read(self.address, &mut bytes[..size]))
            .then(|| words.iter().copied().fold(digest, mix))
    }
}

#[inline(always)]
fn mix(digest: u64, word: u64) -> u64 {
    (digest ^ digest >> 32 ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[inline(always)]
fn high_half(digest: u64) -> u32 {
    (digest >> 32) as u32
}
