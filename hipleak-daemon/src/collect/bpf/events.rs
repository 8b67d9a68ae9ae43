//! Drains the ring buffer.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use aya_log::EbpfLogger;
use bytemuck::try_from_bytes;
use hipleak_common::{Object, ReturnSlot, Sample, StackSample, ThreadStack, may_be_trampoline};

use crate::collect::python;
use crate::collect::unwind::Stack;

/// One drain ends here, so that a flood cannot keep the monitor from its other work.
const LONGEST_DRAIN: usize = 1 << 16;

/// Something that a probe saw.
pub enum Event<S = Stack> {
    /// A sampled acquire, with the number of its entry point and its stack if there was room.
    Acquired(Sample, Option<(u32, S)>),
    /// A release.
    Released(Object),
}

/// A thread's stacks as a probe took them.
pub(crate) struct Capture {
    pub native: Stack,
    pub python: python::Stack,
}

/// The ring buffer. It turns readable when it is an eighth full.
pub struct Events {
    ring: RingBuf<MapData>,
    log: EbpfLogger<&'static dyn log::Log>,
}

impl Events {
    pub(super) fn take(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            ring: super::tables::take(ebpf, "EVENTS")?,
            log: EbpfLogger::init(ebpf)?,
        })
    }

    /// Hands over the waiting events, oldest first.
    pub(crate) fn read(&mut self, mut visit: impl FnMut(Event<Capture>)) {
        self.log.flush();
        for _ in 0..LONGEST_DRAIN {
            let Some(bytes) = self.ring.next() else { break };
            if let Ok(&object) = try_from_bytes::<Object>(&bytes) {
                visit(Event::Released(object));
            } else if let Ok(&sample) = try_from_bytes::<Sample>(&bytes) {
                visit(Event::Acquired(sample, None));
            } else if let Ok(event) = try_from_bytes::<StackSample>(&bytes) {
                let call = (event.rule, Capture::of(&event.stack, &event.outer));
                visit(Event::Acquired(event.sample, Some(call)));
            }
        }
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

impl Capture {
    /// Puts back the return addresses that the return probes of `outer` calls have replaced.
    fn of(stack: &ThreadStack, outer: &[ReturnSlot]) -> Self {
        let length = usize::try_from(stack.length).unwrap_or(0);
        let mut bytes: Box<[u8]> = stack.bytes.get(..length).unwrap_or_default().into();
        for outer in outer {
            let offset = outer
                .at
                .checked_sub(stack.sp)
                .and_then(|offset| usize::try_from(offset).ok());
            if let Some(slot) = offset.and_then(|offset| bytes.get_mut(offset..)?.first_chunk_mut())
                && may_be_trampoline(u64::from_ne_bytes(*slot))
            {
                *slot = outer.address.to_ne_bytes();
            }
        }
        Self {
            native: Stack {
                ip: stack.ip,
                sp: stack.sp,
                bp: stack.bp,
                bytes,
            },
            python: (&stack.python).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn only_trampolines_within_the_copy_are_replaced() {
        let mut stack = ThreadStack {
            sp: 0x100,
            length: 24,
            ..ThreadStack::zeroed()
        };
        stack.bytes[..24].copy_from_slice(bytemuck::bytes_of(&[0x1234_u64, 0x7fff_e000, 0x5678]));
        let outer = [0x108, 0x110, 0x118, 0].map(|at| ReturnSlot { at, address: 0xabc });
        assert_eq!(
            *Capture::of(&stack, &outer).native.bytes,
            *bytemuck::bytes_of(&[0x1234_u64, 0xabc, 0x5678])
        );
    }
}
