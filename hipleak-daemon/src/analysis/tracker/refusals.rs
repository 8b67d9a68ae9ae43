//! Allocations that failed for lack of memory. Frameworks retry them, so one alone means nothing.

use std::collections::BTreeMap;

use crate::catalog::Resource;

/// Refusals are recent for so many seconds.
const RECENT: f64 = 120.0;
/// They persist once so many samples have had some, of late.
const PERSISTENT: usize = 3;
/// Samples closer than this many seconds count as one, since a retry follows at once.
const APART: f64 = 4.0;

#[derive(Default)]
pub struct Refusals {
    totals: BTreeMap<Resource, u64>,
    /// The latest few samples that had some, on the tracker's clock, oldest first.
    times: Vec<f64>,
    resource: Option<Resource>,
    /// Whether the last look found some.
    pub was_last_act: bool,
}

impl Refusals {
    pub fn observe(&mut self, totals: impl Iterator<Item = (Resource, u64)>, now: f64) {
        self.was_last_act = false;
        // A runtime's refusal is also one of the runtime beneath, which comes first and knows less.
        for (resource, total) in totals.filter(|&(_, total)| total > 0) {
            if self.totals.insert(resource, total) < Some(total) {
                (self.resource, self.was_last_act) = (Some(resource), true);
            }
        }
        if self.was_last_act && self.times.last().is_none_or(|last| now - last >= APART) {
            self.times.push(now);
            self.times
                .drain(..self.times.len().saturating_sub(PERSISTENT));
        }
    }

    /// Of the runtime that has most, so that no call counts twice.
    pub fn total(&self) -> u64 {
        let of_runtime = |runtime| {
            let own = self
                .totals
                .iter()
                .filter(|(resource, _)| resource.runtime() == runtime);
            own.map(|(_, total)| total).sum()
        };
        self.totals
            .keys()
            .map(|resource| of_runtime(resource.runtime()))
            .max()
            .unwrap_or(0)
    }

    /// What was last refused, if that was of late.
    pub fn latest(&self, now: f64) -> Option<Resource> {
        self.resource
            .filter(|_| self.times.last().is_some_and(|last| now - last <= RECENT))
    }

    /// What was last refused, if refusals keep coming.
    pub fn persistent(&self, now: f64) -> Option<Resource> {
        self.resource
            .filter(|_| self.times.len() == PERSISTENT && now - self.times[0] <= RECENT)
    }
}
