//! The probes on one library file. All of this may block.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};

use super::guard::Guard;
use super::lock;
use crate::agent::work_queue::{Settings, WorkQueue};
use crate::catalog::Resource;
use crate::collect::bpf::{Attacher, Links, Site};
use crate::collect::discovery::library::{Content, Facts, Opened, plan};

/// Probes that come and go together: those of a family of resources, or those of none.
type Group = Option<Resource>;

/// The probes that are on; `None` once it is closed. It stays locked while any come or go, so
/// that none is left when `close` returns.
type LinkSet = Mutex<Option<BTreeMap<Group, Links>>>;

/// A library file with probes on it.
pub struct Probed {
    pub(super) opened: Opened,
    attacher: Arc<Attacher>,
    sites: BTreeMap<Group, Vec<Site>>,
    links: Arc<LinkSet>,
    pub(super) guard: Guard,
}

impl Probed {
    pub(super) fn attach(opened: Opened, attacher: Arc<Attacher>) -> Result<(Facts, Self)> {
        let (facts, all) = plan(&opened)?;
        let mut sites: BTreeMap<Group, Vec<Site>> = BTreeMap::new();
        for site in all {
            sites.entry(site.entry.family()).or_default().push(site);
        }
        let links = Arc::new(Mutex::new(Some(BTreeMap::new())));
        let guarded = Arc::clone(&links);
        let probed = Self {
            guard: Guard::start(&opened, move || close(&guarded))?,
            opened,
            attacher,
            sites,
            links,
        };
        (probed.sites.keys()).try_for_each(|&group| probed.link(group))?;
        Ok((facts, probed))
    }

    /// The file behind it.
    pub fn content(&self) -> Content {
        self.opened.content
    }

    /// Takes a family's probes off.
    pub fn pause(&self, family: Resource) {
        if let Some(links) = &mut *lock(&self.links) {
            links.remove(&Some(family));
        }
    }

    /// Puts a family's probes back.
    pub fn resume(&self, family: Resource) -> Result<()> {
        self.link(Some(family))
    }

    fn link(&self, group: Group) -> Result<()> {
        if let (Some(links), Some(sites)) = (&mut *lock(&self.links), self.sites.get(&group))
            && !links.contains_key(&group)
        {
            let attached = self.attacher.attach(&self.opened.file, sites);
            links.insert(group, attached.context("the kernel refused its probes")?);
        }
        Ok(())
    }

    /// Takes all probes off for good.
    pub(super) fn close(&self) {
        close(&self.links);
    }
}

impl Drop for Probed {
    /// Before the guard goes.
    fn drop(&mut self) {
        self.close();
    }
}

fn close(links: &LinkSet) {
    let mut locked = lock(links);
    detach(locked.take().unwrap_or_default().into_values(), drop);
}

/// Each link waits for a grace period as it goes, so all wait side by side.
pub fn detach<T: Send + 'static>(holders: impl IntoIterator<Item = T>, release: fn(T)) {
    let queue = WorkQueue::new(Settings {
        name: "detach",
        threads: 64,
        backlog: 1,
        timeout: Duration::MAX,
    });
    let (done, results) = mpsc::channel();
    for (key, holder) in (0..).zip(holders) {
        let done = done.clone();
        queue.submit(key, move || {
            release(holder);
            done.send(()).is_ok()
        });
    }
    drop(done);
    results.iter().for_each(drop);
}
