//! What the kernel charges a process with, whatever its calls say, and the limits on that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::analysis::growth::{Growth, Reading};
use crate::analysis::limits::{Amount, Claim, Input};
use crate::analysis::thresholds::{FORECAST_NOTICE, MATERIAL};
use crate::model::observation::{Headroom, Quantity, Usage};
use crate::model::{self, Forecast, Gauge, Limit, Machine, Outlook, Owner};

/// Reading the usage of all processes together gets this share of a core.
const READING_SHARE: f64 = 0.005;
/// Yet each process is read once in so many seconds, and far more often while it grows.
const LONGEST_REST: f64 = 60.0;
const REST_WHILE_GROWING: f64 = 4.0;
/// A reading that has not come after so many seconds is asked for again.
const UNANSWERED: f64 = 10.0;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Footprint {
    #[serde(alias = "figures")]
    pub amounts: BTreeMap<Quantity, Amount>,
    /// Each with the time at which it was read.
    headroom: Vec<(Headroom, f64)>,
    pub machine: Machine,
    /// What the latest reading could not tell.
    #[serde(skip)]
    pub blind_spot: Option<String>,
    #[serde(skip)]
    owners: BTreeMap<Quantity, Owner>,
    input: Option<Input>,
    /// The CPU time that the process had used at the last sample.
    #[serde(skip)]
    pub cpu_seconds: Option<f64>,
    #[serde(skip)]
    next_reading: f64,
}

impl Footprint {
    pub fn observe_input(&mut self, files: u64, mapped: Option<u64>) {
        self.input.get_or_insert_default().observe(files, mapped);
    }

    pub fn observe(&mut self, quantity: Quantity, at: f64, value: u64) {
        let (value, cpu_seconds, left) = (value as f64, self.cpu_seconds, self.left(quantity));
        let reading = Reading {
            at,
            value,
            cpu_seconds,
        };
        let input = self.input.filter(|_| quantity.is_in_bytes());
        let amount = self.amounts.entry(quantity).or_default();
        amount.observe(reading, quantity.unit(), left, input.unwrap_or_default());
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
        if let Some(input) = &mut self.input {
            input.received = input.received.saturating_add(usage.received_bytes);
        }
        let mut is_hurried = false;
        for (quantity, value) in usage.amounts {
            // Rare readings would take too long to show a trend, so one large gain is enough.
            let gain = self
                .value(quantity)
                .map_or(0, |before| value.saturating_sub(before));
            let reach = gain as f64 * FORECAST_NOTICE.reach / MATERIAL;
            is_hurried |= self.left(quantity).is_some_and(|left| reach > left as f64);
            self.observe(quantity, usage.at, value);
        }
        is_hurried |= !self.forecasts().is_empty();
        let rest = usage.cost_seconds * processes as f64 / READING_SHARE;
        self.next_reading = now
            + rest.min(if is_hurried {
                REST_WHILE_GROWING
            } else {
                LONGEST_REST
            });
        (self.blind_spot, self.owners) = (usage.blind_spot, usage.owners);
        if let Some(machine) = usage.machine {
            self.machine = machine;
        }
    }

    pub fn value(&self, quantity: Quantity) -> Option<u64> {
        Some(self.amounts.get(&quantity)?.value)
    }

    pub fn growth(&self, quantity: Quantity) -> Option<Growth> {
        self.amounts.get(&quantity)?.growth()
    }

    pub fn input_bytes(&self) -> Option<u64> {
        Some(self.input?.total())
    }

    /// Each amount that rises, with each limit on it.
    pub fn claims(&self, pid: u32, at: f64) -> impl Iterator<Item = Claim> {
        self.amounts.iter().flat_map(move |(&quantity, amount)| {
            let rise = amount.any_rise();
            self.limits(quantity)
                .filter_map(move |&(headroom, read_at)| {
                    Some(Claim {
                        pid,
                        quantity,
                        amount: amount.value as f64,
                        growth: rise?,
                        headroom,
                        age: (at - read_at).max(0.0),
                    })
                })
        })
    }

    /// Nearest first.
    pub fn forecasts(&self) -> Vec<Forecast> {
        let all = self.amounts.values().filter_map(|it| it.forecast);
        let mut forecasts: Vec<_> = all.collect();
        // Memory and GTT may both be heading for the host's limit.
        forecasts.sort_by(|a, b| a.limit.cmp(&b.limit).then(a.seconds.total_cmp(&b.seconds)));
        forecasts.dedup_by_key(|next| next.limit);
        forecasts.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        forecasts
    }

    /// The nearest of the limits that have this kind of alarm.
    pub fn nearest_alarm(&self, alarm: fn(&Amount) -> Option<Limit>) -> Option<Limit> {
        let seconds = |it: &Amount| it.forecast.as_ref().map_or(f64::MAX, |next| next.seconds);
        let alarmed = self.amounts.values().filter(|it| alarm(it).is_some());
        alarm(alarmed.min_by(|a, b| seconds(a).total_cmp(&seconds(b)))?)
    }

    pub fn outlook(&self) -> Outlook {
        let outlook =
            |(&quantity, amount): (_, &Amount)| self.left(quantity).map(|_| amount.outlook());
        let outlooks = self.amounts.iter().filter_map(outlook);
        outlooks.max().unwrap_or(Outlook::Unknown)
    }

    /// What is left under the nearest limit on a quantity.
    pub fn left(&self, quantity: Quantity) -> Option<u64> {
        self.limits(quantity).map(|(room, _)| room.left).min()
    }

    fn limits(&self, quantity: Quantity) -> impl Iterator<Item = &(Headroom, f64)> {
        (self.headroom.iter()).filter(move |(room, _)| room.limit.counts().contains(&quantity))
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
        part.amounts.retain(|_, amount| amount.any_rise().is_some());
        part
    }

    pub fn describe(&self) -> model::Footprint {
        let gauge = |quantity| {
            let rise = self.growth(quantity).map(|growth| growth.describe());
            self.amounts.get(&quantity).map(|amount| Gauge {
                value: amount.value,
                growth_per_second: rise.map_or(0.0, |rise| rise.per_second),
                rise,
                owner: self.owners.get(&quantity).copied(),
                history: amount.history().to_vec(),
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
