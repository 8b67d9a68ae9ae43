//! What the kernel charges a process with, whatever its calls say, and the limits on that.

use std::collections::BTreeMap;

use crate::analysis::verdict::{Growth, Trend};
use crate::model::observation::{Headroom, Quantity, Usage};
use crate::model::{self, Gauge, Limit, Machine};

/// Reading the usage of all processes together gets this share of a core.
const READING_SHARE: f64 = 0.005;
/// Yet each process is read once in so many seconds.
const LONGEST_REST: f64 = 60.0;
/// A reading that has not come after so many seconds is asked for again.
const UNANSWERED: f64 = 10.0;

/// One amount and its trend.
#[derive(Default)]
struct Figure {
    amount: u64,
    trend: Trend,
}

#[derive(Default)]
pub struct Footprint {
    figures: BTreeMap<Quantity, Figure>,
    /// Each with the time at which it was read.
    pub headroom: Vec<(Headroom, f64)>,
    pub machine: Machine,
    next_reading: f64,
}

impl Footprint {
    pub fn observe(&mut self, quantity: Quantity, at: f64, amount: u64) {
        let figure = self.figures.entry(quantity).or_default();
        figure.amount = amount;
        figure.trend.observe(at, amount as f64);
    }

    /// Whether to read the usage now.
    pub fn ask(&mut self, now: f64) -> bool {
        let is_due = now >= self.next_reading;
        if is_due {
            self.next_reading = now + UNANSWERED;
        }
        is_due
    }

    /// Takes the usage of one among so many `processes`.
    pub fn settle(&mut self, usage: Usage, now: f64, processes: usize) {
        let rest = usage.cost_seconds * processes as f64 / READING_SHARE;
        self.next_reading = now + rest.min(LONGEST_REST);
        for (quantity, amount) in usage.amounts {
            self.observe(quantity, usage.at, amount);
        }
        if !usage.headroom.is_empty() {
            self.headroom = usage
                .headroom
                .iter()
                .map(|&room| (room, usage.at))
                .collect();
        }
        if let Some(machine) = usage.machine {
            self.machine = machine;
        }
    }

    pub fn amount(&self, quantity: Quantity) -> Option<u64> {
        Some(self.figures.get(&quantity)?.amount)
    }

    pub fn growth(&self, quantity: Quantity) -> Growth {
        (self.figures.get(&quantity)).map_or_else(Growth::default, |figure| figure.trend.growth())
    }

    /// Of nested cgroups, the one with least left.
    pub fn nearest_headroom(&self) -> BTreeMap<Limit, u64> {
        let mut nearest = BTreeMap::new();
        for (room, _) in &self.headroom {
            let left = nearest.entry(room.limit).or_insert(room.left);
            *left = room.left.min(*left);
        }
        nearest
    }

    pub fn describe(&self) -> model::Footprint {
        let gauge = |quantity| {
            self.figures.get(&quantity).map(|figure| Gauge {
                value: figure.amount,
                growth_per_second: figure.trend.growth_per_second(),
                history: figure.trend.history(),
                sites: Vec::new(),
            })
        };
        model::Footprint {
            memory: gauge(Quantity::Memory),
            vram: gauge(Quantity::Vram),
            gtt: gauge(Quantity::Gtt),
            descriptors: gauge(Quantity::Descriptors),
            mappings: gauge(Quantity::Mappings),
        }
    }
}
