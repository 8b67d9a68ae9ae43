//! What a reservoir says about the objects that are outstanding.

use std::collections::HashMap;
use std::sync::Arc;

use super::reservoir::{Entry, Origin, Reservoir};
use super::seconds;
use crate::analysis::caller::{self, weight};
use crate::catalog::Resource;
use crate::model::{AgeBucket, Frame, Site};

/// The upper bounds of the age buckets, in seconds.
const AGES: [u64; 5] = [10, 60, 600, 3600, 86_400];
const MOST_SITES: usize = 8;

/// Ages and call sites, as shares of the sampled objects.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Summary {
    /// How many objects the samples stand for.
    pub objects: f64,
    /// Whether samples have been dropped because releases were lost.
    pub has_gaps: bool,
    /// Youngest first.
    pub ages: Vec<AgeBucket>,
    /// Largest first.
    pub sites: Vec<Site>,
}

impl Summary {
    pub(super) fn of<S>(reservoir: &Reservoir<S>, resource: Resource, now: f64) -> Option<Self> {
        let objects = reservoir.objects();
        let bounds = AGES.map(Some).into_iter().chain([None]);
        let mut ages: Vec<_> = bounds
            .map(|under_seconds| AgeBucket {
                under_seconds,
                share: 0.0,
            })
            .collect();
        for entry in reservoir.entries.values() {
            ages[AGES.partition_point(|&bound| bound as f64 <= age(entry, now))].share +=
                entry.weight / objects;
        }

        let bytes = |entry: &Entry<S>| {
            if resource.has_bytes() {
                entry.bytes()
            } else {
                0.0
            }
        };
        let amounts = |entry: &Entry<S>| Some((entry.weight, bytes(entry)));
        let sites = sites(reservoir.entries.values(), amounts, now);
        (objects > 0.0).then_some(Self {
            objects,
            has_gaps: reservoir.has_gaps,
            ages,
            sites,
        })
    }

    /// Turns the shares into parts of `outstanding`, where the samples stand for fewer.
    pub fn share_out_of(&mut self, outstanding: u64) {
        let seen = (self.objects / outstanding as f64).min(1.0);
        self.ages.iter_mut().for_each(|bucket| bucket.share *= seen);
        self.sites.iter_mut().for_each(|site| site.share *= seen);
    }
}

/// The largest sites. `amounts` gives the objects and the bytes that an entry counts for, or `None`
/// if it only shows that its site goes on adding.
pub(super) fn sites<'a, S: 'a>(
    entries: impl Iterator<Item = &'a Entry<S>> + Clone,
    amounts: impl Fn(&Entry<S>) -> Option<(f64, f64)>,
    now: f64,
) -> Vec<Site> {
    // Objects too young to have been unwound are in flight, and no evidence either way. Stacks
    // that were dropped under load are as likely to be of one site as the others are.
    let settled = entries.filter_map(|entry| match entry.origin() {
        Origin::Known(frames) => Some((entry, frames)),
        _ => None,
    });
    let (all_objects, all_bytes) = (settled.clone())
        .filter_map(|(entry, _)| amounts(entry))
        .fold((0.0, 0.0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    let mut by_stack: HashMap<*const [Frame], Site> = HashMap::new();
    for (entry, frames) in settled {
        let counted = amounts(entry);
        let (objects, bytes) = counted.unwrap_or_default();
        let site = Site {
            share: objects / all_objects,
            bytes_share: (all_bytes > 0.0).then(|| bytes / all_bytes),
            samples: counted.is_some().into(),
            newest_age_seconds: age(entry, now),
            frames: Arc::clone(frames),
        };
        by_stack
            .entry(Arc::as_ptr(frames))
            .and_modify(|known| merge(known, &site))
            .or_insert(site);
    }
    // The largest of the stacks that make one site stands for them all.
    let mut stacks: Vec<_> = by_stack.into_values().collect();
    stacks.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
    let mut by_identity: HashMap<Vec<&Frame>, Site> = HashMap::new();
    for stack in &stacks {
        by_identity
            .entry(caller::identity(&stack.frames))
            .and_modify(|known| merge(known, stack))
            .or_insert_with(|| stack.clone());
    }
    let mut sites: Vec<_> = by_identity
        .into_values()
        .filter(|site| site.samples > 0)
        .collect();
    // A few large buffers matter as much as many small ones, so both kinds make the cut.
    sites.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
    sites.truncate(MOST_SITES);
    sites.sort_by(|a, b| {
        b.share
            .total_cmp(&a.share)
            .then(a.newest_age_seconds.total_cmp(&b.newest_age_seconds))
    });
    sites
}

fn age<S>(entry: &Entry<S>, now: f64) -> f64 {
    (now - seconds(entry.at)).max(0.0)
}

fn merge(site: &mut Site, other: &Site) {
    // Rounding must not take a share past the whole.
    let sum = |a: f64, b: f64| (a + b).min(1.0);
    site.share = sum(site.share, other.share);
    site.bytes_share = site
        .bytes_share
        .zip(other.bytes_share)
        .map(|(a, b)| sum(a, b));
    site.samples += other.samples;
    site.newest_age_seconds = site.newest_age_seconds.min(other.newest_age_seconds);
}
