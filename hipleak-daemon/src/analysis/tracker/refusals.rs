//! Allocations that failed for lack of memory. Frameworks retry them, so one alone means nothing.

use std::collections::BTreeMap;

use crate::analysis::thresholds::{BURST, CLEARLY};
use crate::catalog::Resource;

#[derive(Default)]
pub struct Refusals {
    /// The failures and the successes so far.
    totals: BTreeMap<Resource, (u64, u64)>,
    /// What was last refused, and when on the tracker's clock.
    latest: Option<(Resource, f64)>,
    /// How many samples have had refusals of that since it last succeeded.
    unmet: u32,
    /// Whether the last look found some.
    pub was_last_act: bool,
}

impl Refusals {
    /// Takes the failures of each resource, and its successes where those are known.
    pub fn observe(&mut self, totals: impl Iterator<Item = (Resource, u64, u64)>, now: f64) {
        let (mut refused, mut granted) = (None, Vec::new());
        // A runtime's refusal is also one of the runtime beneath, which comes first and knows less.
        for (resource, failed, acquired) in totals.filter(|&(_, failed, _)| failed > 0) {
            let before = self.totals.insert(resource, (failed, acquired));
            refused = refused.max(before.is_none_or(|it| failed > it.0).then_some(resource));
            granted.extend(before.is_none_or(|it| acquired > it.1).then_some(resource));
        }
        self.was_last_act = refused.is_some();
        if let Some(resource) = refused {
            self.unmet = self.latest(now).map_or(0, |_| self.unmet) + 1;
            self.latest = Some((resource, now));
        }
        if self.latest.is_some_and(|it| granted.contains(&it.0)) {
            self.unmet = 0;
        }
    }

    /// Of the runtime that has most, so that no call counts twice.
    pub fn total(&self) -> u64 {
        let mut by_runtime = BTreeMap::<_, u64>::new();
        for (resource, (failed, _)) in &self.totals {
            *by_runtime.entry(resource.runtime()).or_default() += failed;
        }
        by_runtime.into_values().max().unwrap_or(0)
    }

    /// What was last refused, if that was of late.
    pub fn latest(&self, now: f64) -> Option<Resource> {
        let (resource, at) = self.latest?;
        (now - at <= BURST).then_some(resource)
    }

    /// The same, if refusals keep coming and no retry succeeds.
    pub fn persistent(&self, now: f64) -> Option<Resource> {
        self.latest(now)
            .filter(|_| f64::from(self.unmet) >= CLEARLY)
    }
}
