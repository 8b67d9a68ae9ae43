//! What a workload's processes did, for its next one: suspicion is inherited, and so is innocence.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ending::Pattern;
use super::process::Tracked;
use crate::analysis::growth::Growth;
use crate::analysis::thresholds::{BURST, CLEARLY, CURED_AFTER, MATERIAL, NEGLIGIBLE, WARM_UP};
use crate::model::observation::Quantity;
use crate::model::{Process, Workload, WorkloadDeaths};

const MOST_RECORDS: usize = 256;
const MOST_LISTED: usize = 32;
/// In seconds: how long a death is listed, and how long an unused record is kept.
const LISTED_FOR: f64 = 3600.0;
const KEPT_FOR: f64 = 30.0 * 86_400.0;

/// By the workload and the program's name.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Workloads(BTreeMap<String, Record>);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    /// The present run of deaths, and how the last of them grew.
    deaths: Option<(WorkloadDeaths, Pattern)>,
    /// Where each amount levelled off after a rise towards a limit.
    plateaus: BTreeMap<Quantity, u64>,
    /// In Unix seconds.
    used_at: f64,
}

/// Pods of one Deployment differ in a random ending of five characters.
pub(super) fn key(comm: &str, workload: &Workload) -> String {
    let Workload {
        unit,
        container,
        pod,
        namespace,
        hpc_job,
        ..
    } = workload;
    let pod = (pod.rsplit_once('-').filter(|(_, ending)| ending.len() == 5))
        .map_or(&**pod, |(stem, _)| stem);
    // The tasks of an array run one script.
    let job = hpc_job.split('_').next().unwrap_or_default();
    [comm, unit, container, pod, namespace, job].join("\n")
}

impl Workloads {
    pub(super) fn of(&self, process: &Tracked) -> Option<&Record> {
        self.0.get(process.workload_key.as_ref()?)
    }

    /// Learns from a live process, after a sample at `at`.
    pub(super) fn follow(&mut self, process: &mut Tracked, at: f64, now: f64) {
        let Some(key) = &process.workload_key else {
            return;
        };
        for (&quantity, amount) in &process.footprint.amounts {
            // A leak that pauses has not levelled off, nor has a process that is stuck at its limit.
            if amount.has_levelled_off()
                && !process.is_leaking()
                && process.refusals.latest(now).is_none()
            {
                self.entry(key, at).plateaus.insert(quantity, amount.value);
            }
        }
        let Some(record) = self.0.get_mut(key) else {
            return;
        };
        record.used_at = at;
        let Some((deaths, pattern)) = record.predecessor_of(process) else {
            process.earlier_deaths = 0;
            return;
        };
        process.earlier_deaths = deaths.count;
        for &(resource, unit, rate) in &pattern.resources {
            if let Some(meter) = process.meters.get_mut(&resource)
                && pattern.is_repeated_by(rate, meter.growth_in(unit))
            {
                meter.repeats(unit, now);
            }
        }
        let rises = |(&quantity, &rate): (&Quantity, &f64)| {
            (process.footprint.growth(quantity))
                .is_some_and(|growth| CLEARLY * growth.per_second >= rate)
        };
        let mut meters = pattern
            .resources
            .iter()
            .filter_map(|it| process.meters.get(&it.0));
        if pattern.quantities.iter().any(rises) || meters.any(super::Meter::is_leaking) {
            process.level_since = now;
        } else if now - process.level_since >= pattern.life.clamp(BURST, CURED_AFTER) {
            (record.deaths, process.earlier_deaths) = (None, 0);
        }
    }

    /// Notes a death of growth. `report` is the last of `process`.
    pub(super) fn died(&mut self, process: &Tracked, report: &Process, pattern: Pattern) {
        let (Some(key), Some(death), Some(ending)) =
            (&process.workload_key, &report.death, report.ended)
        else {
            return;
        };
        let record = self.entry(key, ending.at);
        let earlier = record.deaths.as_ref().map_or(0, |(deaths, _)| deaths.count);
        // Workers that die side by side are one death.
        let is_next = earlier == 0 || record.predecessor_of(process).is_some();
        let deaths = WorkloadDeaths {
            comm: report.comm.clone(),
            workload: report.workload.clone(),
            count: earlier + u32::from(is_next),
            pid: report.pid,
            ended_at: ending.at,
            death: death.clone(),
            caller: report.caller.clone(),
        };
        record.deaths = Some((deaths, pattern));
        record.plateaus.clear();
    }

    /// The recent deaths, newest first.
    pub(super) fn deaths(&self, at: f64) -> Vec<WorkloadDeaths> {
        let all = self
            .0
            .values()
            .filter_map(|record| Some(&record.deaths.as_ref()?.0));
        let mut recent: Vec<_> = all
            .filter(|deaths| at - deaths.ended_at < LISTED_FOR)
            .cloned()
            .collect();
        recent.sort_by(|a, b| b.ended_at.total_cmp(&a.ended_at));
        recent.truncate(MOST_LISTED);
        recent
    }

    fn entry(&mut self, key: &str, at: f64) -> &mut Record {
        self.0.retain(|_, record| at - record.used_at < KEPT_FOR);
        if self.0.len() >= MOST_RECORDS && !self.0.contains_key(key) {
            let stalest = self
                .0
                .iter()
                .min_by(|a, b| a.1.used_at.total_cmp(&b.1.used_at));
            let stalest = stalest.map(|(key, _)| key.clone()).unwrap_or_default();
            self.0.remove(&stalest);
        }
        let record = self.0.entry(key.to_owned()).or_default();
        record.used_at = at;
        record
    }
}

impl Record {
    /// The last death, if the process came after it rather than beside it.
    fn predecessor_of(&self, process: &Tracked) -> Option<&(WorkloadDeaths, Pattern)> {
        // A start time is known to a second or two.
        (self.deaths.as_ref())
            .filter(|(_, pattern)| process.started_at >= pattern.last_seen_at - 2.0)
    }

    /// Whether an amount grows as it did before the predecessor's death.
    pub fn is_repeated_in(&self, quantity: Quantity, process: &Tracked) -> bool {
        self.predecessor_of(process).is_some_and(|(_, pattern)| {
            let growth = process.footprint.growth(quantity);
            (pattern.quantities.get(&quantity))
                .is_some_and(|&rate| pattern.is_repeated_by(rate, growth))
        })
    }

    /// Whether an earlier process levelled off between this amount and the limit.
    pub fn levelled_above(&self, quantity: Quantity, amount: f64, limit: f64) -> bool {
        let plateau = self.plateaus.get(&quantity).map(|&plateau| plateau as f64);
        plateau.is_some_and(|plateau| amount <= (1.0 + NEGLIGIBLE) * plateau && plateau < limit)
    }
}

impl Pattern {
    /// A warm-up passes through every rate as it slows, so the growth must have lasted a while.
    fn is_repeated_by(&self, rate: f64, growth: Option<Growth>) -> bool {
        growth.is_some_and(|growth| {
            (rate / CLEARLY..=rate * CLEARLY).contains(&growth.per_second)
                && growth.span >= MATERIAL * self.life.min(WARM_UP)
        })
    }
}
