//! How much of a resource the runtimes of one process may keep in their pools.

use crate::analysis::thresholds::NEGLIGIBLE;
use crate::catalog::{POOLS, Pool, Release, Resource, Runtime};
use crate::model::{Machine, Site};

pub struct Pools {
    kept: Vec<&'static Pool>,
    streams: f64,
}

impl Pools {
    /// `streams` are those that the program has made. Each GPU has a default one too.
    pub fn new(
        runtimes: impl Iterator<Item = (Runtime, Option<Release>)>,
        streams: u64,
        machine: &Machine,
    ) -> Self {
        let kept = runtimes.flat_map(|(runtime, release)| {
            let is_kept =
                move |pool: &&Pool| pool.runtime == runtime && release >= Some(pool.since);
            POOLS.iter().filter(is_kept)
        });
        Self {
            kept: kept.collect(),
            streams: streams as f64 + machine.gpus.len().max(1) as f64,
        }
    }

    /// The most objects of `resource` that they hold. `sites` made those that are outstanding.
    pub fn size(&self, resource: Resource, sites: &[Site]) -> f64 {
        let applies = |pool: &&&Pool| {
            // The stacks rule a pool out once they put nearly all objects down to other calls.
            let others = sites.iter().filter(|site| is_elsewhere(site, pool));
            pool.resource == resource
                && others.map(|site| site.share).sum::<f64>() < 1.0 - NEGLIGIBLE
        };
        let pools = self.kept.iter().filter(applies);
        self.streams * f64::from(pools.map(|pool| pool.per_stream).sum::<u32>())
    }
}

/// Whether the stack leaves the runtimes, and by a known call that does not fill the pool.
fn is_elsewhere(site: &Site, pool: &Pool) -> bool {
    let mut frames = site.frames.iter();
    let entry = frames.rposition(|frame| Runtime::of_library(&frame.module).is_some());
    let call = entry.filter(|entry| entry + 1 < site.frames.len());
    call.and_then(|entry| site.frames[entry].function.as_deref())
        .is_some_and(|call| !call.starts_with(pool.calls))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Frame;

    fn size(version: &str, stack: &[(&str, &str)]) -> f64 {
        let frame = |&(module, function): &(&str, &str)| Frame {
            module: module.to_owned(),
            function: Some(function.to_owned()),
            ..Frame::default()
        };
        let site = Site {
            share: 1.0,
            bytes_share: None,
            samples: 100,
            newest_age_seconds: 0.0,
            frames: stack.iter().map(frame).collect(),
        };
        let runtimes = [(Runtime::Hip, crate::catalog::release(version))];
        let pools = Pools::new(runtimes.into_iter(), 1, &Machine::default());
        assert!(pools.size(Resource::HipEvent, &[]) < 1.0);
        pools.size(Resource::HsaSignal, &[site])
    }

    #[test]
    fn a_pool_counts_for_its_releases_unless_the_stacks_rule_it_out() {
        let create = ("libhsa-runtime64.so.1", "hsa_amd_signal_create");
        let under = |call| [create, ("libamdhip64.so.7", call), ("app", "main")];
        let sizes = [
            size("7.2.53211", &under("hipMemcpyAsync")),
            size(">=7.2", &[create]),
            size("7.2.53211", &under("hipEventRecord")),
            size("6.4.43484", &under("hipMemcpy")),
            size("7.2.53211", &[create, ("app", "main")]),
            size("5.2.21153", &[]),
            size("unknown", &[]),
        ];
        assert_eq!(sizes[..], [2256.0, 2256.0, 256.0, 256.0, 0.0, 0.0, 0.0]);
    }
}
