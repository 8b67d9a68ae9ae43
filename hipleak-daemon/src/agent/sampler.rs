//! Carries the ring buffer's events into the ledger, and its survivors to the unwinder and back.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

use super::worker::Worker;
use crate::analysis::ledger::{Counters, Ledger, Summary, Ticket};
use crate::catalog::{self, Resource};
use crate::collect::bpf::{Event, Events};
use crate::collect::procfs::Host;
use crate::collect::unwind::{ProcessKey, Stack, Unwinder};
use crate::model::Frame;

/// How many stacks may wait for the unwinder.
const BACKLOG: usize = 256;

/// A stack, and the number of the entry point that it called.
type Call = (u32, Stack);
type Unwound = (Ticket, Option<Arc<[Frame]>>);

pub struct Sampler {
    events: Events,
    ledger: Ledger<Call>,
    /// `None` asks it to free what it no longer needs.
    unwinder: Worker<Option<(Ticket, Call)>, Option<Unwound>>,
    /// The serials of processes that are not reported.
    ignored: HashSet<u32>,
    refused_stacks: u64,
}

impl Sampler {
    pub fn start(events: Events, host: Host) -> Result<Self> {
        let mut unwinder = Unwinder::new(host);
        let work = move |job: Option<(Ticket, Call)>| {
            let Some((ticket, (rule, stack))) = job else {
                unwinder.trim();
                return None;
            };
            let process = ProcessKey {
                pid: ticket.sample.pid,
                serial: ticket.sample.object.serial,
            };
            let entry = catalog::numbered().find(|&(number, _)| number == rule);
            Some((
                ticket,
                entry.and_then(|(_, entry)| {
                    unwinder.name(process, entry.symbol, entry.resource().runtime(), &stack)
                }),
            ))
        };
        Ok(Self {
            events,
            ledger: Ledger::new(fastrand::Rng::new()),
            unwinder: Worker::start("unwinder", BACKLOG, work)?,
            ignored: HashSet::new(),
            refused_stacks: 0,
        })
    }

    /// Moves everything on that is ready to move.
    pub fn pump(&mut self) {
        self.events.drain(|event| match event {
            Event::Acquired(sample, _) if self.ignored.contains(&sample.object.serial) => {}
            Event::Acquired(sample, call) => self.ledger.acquired(sample, call),
            Event::Released(object) => self.ledger.released(object),
        });
        for (ticket, frames) in self.unwinder.answers().flatten() {
            self.ledger.unwound(ticket, frames);
        }
        let now = monotonic_seconds();
        while let Some((ticket, call)) = self.ledger.next_survivor(now) {
            if !self.unwinder.ask(Some((ticket, call))) {
                self.ledger.unwound(ticket, None);
                self.refused_stacks += 1;
            }
        }
    }

    pub fn review(
        &mut self,
        serial: u32,
        resource: Resource,
        counters: Counters,
    ) -> Option<Summary> {
        self.ledger
            .review(serial, resource, counters, monotonic_seconds())
    }

    /// Forgets the processes that are not `wanted`, and takes no more samples of the `ignored`.
    pub fn retain(&mut self, wanted: impl Fn(u32) -> bool, ignored: HashSet<u32>) {
        self.ledger.retain(wanted);
        self.ignored = ignored;
        self.unwinder.ask(None);
    }

    pub fn dropped_stacks(&self) -> u64 {
        self.ledger.dropped_stacks() + self.refused_stacks
    }
}

impl AsFd for Sampler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// The clock of the probes' samples.
fn monotonic_seconds() -> f64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
}
