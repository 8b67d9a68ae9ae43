//! Drains the ring buffer.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use aya_log::EbpfLogger;
use bytemuck::try_from_bytes;
use hipleak_common::{Object, Sample, StackSample, may_be_trampoline};

use crate::collect::unwind::Stack;

/// One drain ends here, so that a flood cannot keep the monitor from its other work.
const LONGEST_DRAIN: usize = 1 << 16;

/// Something that a probe saw.
pub enum Event {
    /// A sampled acquire, with the number of its entry point and its stack if there was room.
    Acquired(Sample, Option<(u32, Stack)>),
    /// A release.
    Released(Object),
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
    pub fn drain(&mut self, mut visit: impl FnMut(Event)) {
        self.log.flush();
        for _ in 0..LONGEST_DRAIN {
            let Some(bytes) = self.ring.next() else { break };
            if let Ok(&object) = try_from_bytes::<Object>(&bytes) {
                visit(Event::Released(object));
            } else if let Ok(&sample) = try_from_bytes::<Sample>(&bytes) {
                visit(Event::Acquired(sample, None));
            } else if let Ok(event) = try_from_bytes::<StackSample>(&bytes) {
                visit(Event::Acquired(
                    event.sample,
                    Some((event.rule, stack_of(event))),
                ));
            }
        }
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

/// Puts back the return addresses that the return probes of outer calls have replaced.
fn stack_of(event: &StackSample) -> Stack {
    let mut bytes: Box<[u8]> = event
        .bytes
        .get(..event.length as usize)
        .unwrap_or_default()
        .into();
    for outer in event.outer {
        let offset = outer
            .at
            .checked_sub(event.sp)
            .and_then(|offset| usize::try_from(offset).ok());
        if let Some(slot) = offset.and_then(|offset| bytes.get_mut(offset..)?.first_chunk_mut())
            && may_be_trampoline(u64::from_ne_bytes(*slot))
        {
            *slot = outer.address.to_ne_bytes();
        }
    }
    Stack {
        ip: event.ip,
        sp: event.sp,
        bp: event.bp,
        bytes,
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use hipleak_common::ReturnSlot;

    use super::*;

    #[test]
    fn only_trampolines_within_the_copy_are_replaced() {
        let mut event = StackSample {
            sp: 0x100,
            length: 24,
            ..StackSample::zeroed()
        };
        event.bytes[..24].copy_from_slice(bytemuck::bytes_of(&[0x1234_u64, 0x7fff_e000, 0x5678]));
        event.outer = [0x108, 0x110, 0x118, 0].map(|at| ReturnSlot { at, address: 0xabc });
        assert_eq!(
            *stack_of(&event).bytes,
            *bytemuck::bytes_of(&[0x1234_u64, 0xabc, 0x5678])
        );
    }
}
