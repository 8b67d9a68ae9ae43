//! Unwinds and names stacks. `docs/call-sites.md` has the method and its limits.

mod api;
pub(crate) mod cache;
mod cfi;
mod debug_file;
mod demangle;
mod location;
mod space;
#[cfg(test)]
mod tests;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use self::{
    cache::Cache,
    cfi::Registers,
    location::Location,
    space::{FileId, Space},
};
use crate::catalog::Runtime;
use crate::collect::procfs::Host;
use crate::model::Frame;

const MAX_FRAMES: usize = 32;
const CACHE_BYTES: usize = 6 << 20;
const KEEP_UNUSED: Duration = Duration::from_mins(1);
/// How many stacks may be added before those that nobody holds are dropped.
const LOOSE_STACKS: usize = 256;

/// A thread's registers and the top of its stack, at the moment a probed call returns.
#[derive(Clone, Debug)]
pub struct Stack {
    /// The return address, in the caller.
    pub ip: u64,
    /// The stack pointer, just above that return address.
    pub sp: u64,
    /// The frame pointer, or whatever else the register holds.
    pub bp: u64,
    /// The memory from `sp` upwards. The stack is named as far as this reaches.
    pub bytes: Box<[u8]>,
}

/// One process image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessKey {
    /// Its id, as `/proc` shows it.
    pub pid: u32,
    /// Differs after an exec, or when the id is reused.
    pub serial: u32,
}

/// Turns stacks into frames. It reads files, which can block, so it belongs on a thread of its own.
///
/// What it remembers is per return address, so a library's size costs no memory. No file stays
/// open between calls.
pub struct Unwinder {
    host: Host,
    spaces: Cache<ProcessKey, Space>,
    locations: Locations,
    stacks: HashSet<Arc<[Frame]>>,
    stacks_held: usize,
}

/// By file and file offset, so that processes share them.
type Locations = Cache<(FileId, u64), Arc<Location>>;

impl Unwinder {
    /// An unwinder for the processes of `host`.
    pub fn new(host: Host) -> Self {
        Self {
            host,
            spaces: Cache::new(CACHE_BYTES),
            locations: Cache::new(CACHE_BYTES),
            stacks: HashSet::new(),
            stacks_held: 0,
        }
    }

    /// The frames of `stack`: first `callee`, the probed function, then its callers outwards.
    ///
    /// Equal results share one allocation. `None` means that the process is gone, or cannot be
    /// read, and too little is remembered of it.
    pub fn name(
        &mut self,
        process: ProcessKey,
        callee: &str,
        callee_runtime: Runtime,
        stack: &Stack,
    ) -> Option<Arc<[Frame]>> {
        self.name_within(process, callee, Some(callee_runtime), stack, Vec::new())
    }

    /// As [`Self::name`], followed by an interpreter's `outer` frames. A `callee` of no runtime is
    /// the kernel's.
    pub(crate) fn name_within(
        &mut self,
        process: ProcessKey,
        callee: &str,
        callee_runtime: Option<Runtime>,
        stack: &Stack,
        outer: Vec<Frame>,
    ) -> Option<Arc<[Frame]>> {
        let mut space = match self.spaces.take(&process) {
            Some(space) => space,
            None => Space::read(&self.host, process.pid)?,
        };
        let frames = walk(
            &mut space,
            &mut self.locations,
            callee,
            callee_runtime,
            stack,
        );
        let bytes = space.bytes();
        self.spaces.put(process, space, bytes);
        Some(self.share(frames?.into_iter().chain(outer).collect()))
    }

    /// Forgets what has not been used for a minute.
    pub fn trim(&mut self) {
        if let Some(cutoff) = Instant::now().checked_sub(KEEP_UNUSED) {
            self.forget_before(cutoff);
        }
    }

    fn forget_before(&mut self, cutoff: Instant) {
        self.spaces.forget_before(cutoff);
        self.locations.forget_before(cutoff);
        self.drop_loose_stacks();
    }

    fn share(&mut self, frames: Vec<Frame>) -> Arc<[Frame]> {
        if let Some(known) = self.stacks.get(frames.as_slice()) {
            return Arc::clone(known);
        }
        if self.stacks.len() >= self.stacks_held + LOOSE_STACKS {
            self.drop_loose_stacks();
        }
        let frames = Arc::from(frames);
        self.stacks.insert(Arc::clone(&frames));
        frames
    }

    fn drop_loose_stacks(&mut self) {
        self.stacks.retain(|frames| Arc::strong_count(frames) > 1);
        self.stacks.shrink_to_fit();
        self.stacks_held = self.stacks.len();
    }
}

fn walk(
    space: &mut Space,
    locations: &mut Locations,
    callee: &str,
    runtime: Option<Runtime>,
    stack: &Stack,
) -> Option<Vec<Frame>> {
    space.refresh_if_old();
    let mut frames = vec![match runtime {
        Some(runtime) => space.entry_point(callee, runtime, None),
        None => Frame {
            function: Some(callee.to_owned()),
            module: Frame::KERNEL.to_owned(),
            ..Frame::default()
        },
    }];
    let mut next = Some(Registers::of(stack));
    // Calls that were inlined do not count.
    let mut most = MAX_FRAMES;
    while let Some(registers) = next.filter(|_| frames.len() < most) {
        // One byte back is inside the call, even where that is its function's last instruction.
        let (found, location) = space.locate(registers.ip.wrapping_sub(1), locations)?;
        if let (Some((called, runtime)), Some(inner)) = (&location.calls, frames.last())
            && inner.function.as_ref() != Some(called)
        {
            frames.push(space.entry_point(called, *runtime, Some(inner)));
        }
        most += location.inlined.len();
        frames.extend(found);
        next = (location.rule.as_ref()).and_then(|rule| rule.caller(registers, stack));
    }
    frames.truncate(most);
    Some(frames)
}
