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
        let age = |entry: &Entry<S>| (now - seconds(entry.at)).max(0.0);
        let bounds = AGES.map(Some).into_iter().chain([None]);
        let mut ages: Vec<_> = bounds
            .map(|under_seconds| AgeBucket {
                under_seconds,
                share: 0.0,
            })
            .collect();
        for entry in reservoir.entries.values() {
            ages[AGES.partition_point(|&bound| bound as f64 <= age(entry))].share +=
                entry.weight / objects;
        }

        // Objects too young to have been unwound are in flight, and no evidence either way. Stacks
        // that were dropped under load are as likely to be of one site as the others are.
        let settled = || {
            reservoir
                .entries
                .values()
                .filter(|entry| matches!(entry.origin(), Origin::Known(_)))
        };
        let (all_objects, all_bytes) = settled().fold((0.0, 0.0), |sum, entry| {
            (sum.0 + entry.weight, sum.1 + entry.bytes())
        });
        let mut by_stack: HashMap<*const [Frame], Site> = HashMap::new();
        for entry in settled() {
            let Origin::Known(frames) = entry.origin() else {
                continue;
            };
            let site = Site {
                share: entry.weight / all_objects,
                bytes_share: (resource.has_bytes() && all_bytes > 0.0)
                    .then(|| entry.bytes() / all_bytes),
                samples: 1,
                newest_age_seconds: age(entry),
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
        let mut sites: Vec<_> = by_identity.into_values().collect();
        // A few large buffers matter as much as many small ones, so both kinds make the cut.
        sites.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
        sites.truncate(MOST_SITES);
        sites.sort_by(|a, b| {
            b.share
                .total_cmp(&a.share)
                .then(a.newest_age_seconds.total_cmp(&b.newest_age_seconds))
        });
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

fn merge(site: &mut Site, other: &Site) {
    site.share += other.share;
    site.bytes_share = site.bytes_share.zip(other.bytes_share).map(|(a, b)| a + b);
    site.samples += other.samples;
    site.newest_age_seconds = site.newest_age_seconds.min(other.newest_age_seconds);
}
