//! Picks the code to look at first, from the stacks of what a process still holds.

mod path;

use std::cmp::Reverse;

pub(crate) use self::path::path;
use crate::catalog::Runtime;
use crate::model::{Caller, Layer, Process, Site, State};

/// When a site last made something that is still held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// Lately, for the age of its process.
    Adding,
    /// Some time ago.
    Idle,
    /// As the process started.
    StartupPool,
}

pub(crate) fn activity(site: &Site, process: &Process) -> Activity {
    let life = process.observed_at - process.started_at;
    if life - site.newest_age_seconds < (life / 4.0).min(900.0) {
        Activity::StartupPool
    } else if site.newest_age_seconds <= (life / 10.0).clamp(5.0, 3600.0) {
        Activity::Adding
    } else {
        Activity::Idle
    }
}

/// A site's share of the objects or of the bytes, whichever is larger.
pub(crate) fn weight(site: &Site) -> f64 {
    site.share.max(site.bytes_share.unwrap_or(0.0))
}

/// The one site to name for a process that grows. The diagnosis must have been made.
///
/// Where the program keeps handles, the call that made those is the one to fix.
pub(crate) fn of(process: &Process) -> Option<Caller> {
    let layer = process.diagnosis.as_ref().map(|found| found.layer);
    let growing = (process.resources.iter()).filter(|used| used.state != State::Stable);
    let used = growing.min_by_key(|used| {
        let in_hsa = used.resource.runtime() == Runtime::Hsa;
        (
            Reverse(used.state),
            in_hsa == (layer == Some(Layer::Application)),
        )
    })?;
    let site = (used.sites.iter())
        .filter(|site| activity(site, process) != Activity::StartupPool)
        .max_by(|a, b| weight(a).total_cmp(&weight(b)))?;
    Some(Caller {
        resource: Some(used.resource),
        share: weight(site),
        by_bytes: weight(site) > site.share,
        path: path(site),
        note: None,
    })
}
