//! What the kernel charges a process with, whatever its calls say, and the limits on that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::analysis::steady::{Mark, Marks, Rise};
use crate::analysis::verdict::{Growth, Trend};
use crate::model::observation::{Headroom, Quantity, Usage};
use crate::model::{self, Gauge, Limit, Machine};

/// Reading the usage of all processes together gets this share of a core.
const READING_SHARE: f64 = 0.005;
/// Yet each process is read once in so many seconds, and far more often while it grows.
const LONGEST_REST: f64 = 60.0;
const REST_WHILE_GROWING: f64 = 4.0;
/// A reading that has not come after so many seconds is asked for again.
const UNANSWERED: f64 = 10.0;
/// A limit is near once an amount has gained this share of what is left.
const NEAR: f64 = 1.0 / 64.0;

/// One amount and its past.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Figure {
    pub amount: u64,
    trend: Trend,
    pub marks: Marks,
    /// The steady rise that threatens a limit, if one is near.
    pub threat: Option<Rise>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Footprint {
    pub figures: BTreeMap<Quantity, Figure>,
    /// Each with the time at which it was read.
    pub headroom: Vec<(Headroom, f64)>,
    pub machine: Machine,
    /// What the latest reading could not tell.
    #[serde(skip)]
    pub blind_spot: Option<String>,
    input: Option<Input>,
    #[serde(skip)]
    next_reading: f64,
}

/// What a process has read, from readings that fall whenever it unmaps a file.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Input {
    /// The sums of the readings' rises and falls.
    total: u64,
    unmapped: u64,
}

impl Figure {
    pub fn growth(&self) -> Growth {
        let of_threat = |Rise {
                             per_second, span, ..
                         }| Growth { per_second, span };
        self.threat.map_or_else(|| self.trend.growth(), of_threat)
    }
}

impl Footprint {
    pub fn observe_input(&mut self, reading: u64) {
        let Input { total, unmapped } = self.input.get_or_insert_default();
        let last = total.saturating_sub(*unmapped);
        *total = total.saturating_add(reading.saturating_sub(last));
        *unmapped = unmapped.saturating_add(last.saturating_sub(reading));
    }

    pub fn observe(&mut self, quantity: Quantity, at: f64, amount: u64) {
        let left = self.left(quantity).map(|left| left as f64);
        let input = self
            .input
            .filter(|_| quantity.is_in_bytes())
            .unwrap_or_default();
        let figure = self.figures.entry(quantity).or_default();
        figure.amount = amount;
        let amount = amount as f64;
        figure.trend.observe(at, amount);
        figure.marks.push(Mark {
            at,
            amount,
            input: input.total as f64,
            unmapped: input.unmapped as f64,
            left,
        });
        let is_near = left.is_some_and(|left| figure.marks.gain() >= NEAR * left);
        figure.threat = is_near
            .then(|| figure.marks.rises().find(Rise::threatens))
            .flatten();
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
        if !usage.headroom.is_empty() {
            self.headroom = usage
                .headroom
                .iter()
                .map(|&room| (room, usage.at))
                .collect();
        }
        let mut is_hurried = false;
        for (quantity, amount) in usage.amounts {
            // Rare readings would take too long to show a trend, so one large gain is enough.
            let gain = self
                .amount(quantity)
                .map_or(0, |before| amount.saturating_sub(before));
            is_hurried |= self
                .left(quantity)
                .is_some_and(|left| gain as f64 > NEAR * left as f64);
            self.observe(quantity, usage.at, amount);
        }
        is_hurried |= self.figures.values().any(|figure| figure.threat.is_some());
        let rest = usage.cost_seconds * processes as f64 / READING_SHARE;
        self.next_reading = now
            + rest.min(if is_hurried {
                REST_WHILE_GROWING
            } else {
                LONGEST_REST
            });
        self.blind_spot = usage.blind_spot;
        if let Some(machine) = usage.machine {
            self.machine = machine;
        }
    }

    pub fn amount(&self, quantity: Quantity) -> Option<u64> {
        Some(self.figures.get(&quantity)?.amount)
    }

    pub fn growth(&self, quantity: Quantity) -> Growth {
        self.figures
            .get(&quantity)
            .map(Figure::growth)
            .unwrap_or_default()
    }

    pub fn input_bytes(&self) -> Option<u64> {
        Some(self.input?.total)
    }

    /// The nearest limit on a quantity.
    pub fn nearest(&self, quantity: Quantity) -> Option<Headroom> {
        let rooms = self.headroom.iter().map(|&(room, _)| room);
        rooms
            .filter(|room| room.limit.counts().contains(&quantity))
            .min_by_key(|room| room.left)
    }

    fn left(&self, quantity: Quantity) -> Option<u64> {
        Some(self.nearest(quantity)?.left)
    }

    /// Of nested cgroups, the one with least left.
    pub fn headroom_by_limit(&self) -> BTreeMap<Limit, u64> {
        let mut nearest = BTreeMap::new();
        for (room, _) in &self.headroom {
            let left = nearest.entry(room.limit).or_insert(room.left);
            *left = room.left.min(*left);
        }
        nearest
    }

    /// What a forecast needs to go on after a restart.
    pub fn growing_part(&self) -> Self {
        let mut part = self.clone();
        part.figures.retain(|_, figure| {
            figure.growth().per_second > 0.0 || figure.marks.rises().next().is_some()
        });
        part
    }

    pub fn describe(&self) -> model::Footprint {
        let gauge = |quantity| {
            self.figures.get(&quantity).map(|figure| Gauge {
                value: figure.amount,
                growth_per_second: figure.growth().per_second,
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
