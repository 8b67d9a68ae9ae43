//! One library file, from opening it to taking its probes off. All of this may block.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use super::Facts;
use super::guard::Guard;
use crate::catalog::{Plan, Resource, Runtime};
use crate::collect::bpf::{Attacher, Links, Site};
use crate::collect::elf::{self, Inspection};
use crate::collect::procfs;
use crate::model::{LibraryStatus, RuntimeInfo};
use crate::text;

/// The device and inode of an open file.
pub(super) type FileId = (u64, u64);

/// Tells that two files are one, where overlay mounts give it different devices: its size, and
/// the times of its last write and change to the nanosecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Content {
    size: u64,
    written: (i64, i64),
    changed: (i64, i64),
}

impl Content {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        let stat = file.metadata()?;
        Ok(Self {
            size: stat.size(),
            written: (stat.mtime(), stat.mtime_nsec()),
            changed: (stat.ctime(), stat.ctime_nsec()),
        })
    }

    /// Renaming or deleting a file changes it too, but leaves its bytes alone.
    pub(super) fn was_written_since(self, earlier: Self) -> bool {
        (self.size, self.written) != (earlier.size, earlier.written)
    }
}

/// An open runtime library.
pub struct Opened {
    file: Arc<File>,
    pub(super) path: PathBuf,
    pub(super) runtime: Runtime,
    pub(super) id: FileId,
    pub(super) content: Content,
    /// The mount that this file, and so any probe on it, keeps busy.
    pub(super) mount: u64,
}

impl Opened {
    /// `None` if `file`, known as `path`, is no runtime.
    fn new(file: Arc<File>, path: &Path) -> Result<Option<Self>> {
        let Some(runtime) = elf::identify(&file, path)? else {
            return Ok(None);
        };
        let stat = file.metadata()?;
        Ok(Some(Self {
            runtime,
            path: path.to_owned(),
            id: (stat.dev(), stat.ino()),
            content: Content::of(&file)?,
            mount: procfs::mount_id(&file)?,
            file,
        }))
    }

    /// Opens a runtime library by its path.
    pub fn at(path: &Path) -> Result<Self> {
        let real = path.canonicalize()?;
        ensure!(real.is_file(), "it is not a regular file");
        let names = Runtime::ALL.map(Runtime::library_stem).join(", ");
        Self::new(File::open(&real)?.into(), &real)?
            .with_context(|| format!("it is none of the runtimes {names}"))
    }

    /// Opens what a process maps. `None` if that is no runtime.
    pub fn mapped_by(
        process: &procfs::ProcessDir,
        mapping: &procfs::Mapping,
    ) -> Result<Option<Self>> {
        Self::new(process.open_mapped(mapping)?.into(), &mapping.path)
    }

    /// The same file, as it is now.
    pub(super) fn again(&self) -> Result<Self> {
        // A lease belongs to one opening of a file, and the last guard may not have ended yet.
        let file = File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?;
        Self::new(file.into(), &self.path)?.context("it is no runtime any more")
    }
}

impl Facts {
    /// A library that is not probed, and of which only the name is known.
    pub(super) fn unprobed(
        runtime: Runtime,
        path: &Path,
        status: LibraryStatus,
        reason: &str,
    ) -> Self {
        let path = text::printable(path.as_os_str().as_encoded_bytes());
        let info = RuntimeInfo {
            runtime,
            version: "unknown".into(),
            path,
            build_id: None,
            advisories: Vec::new(),
        };
        Self {
            info,
            content: None,
            status,
            reason: Some(text::printable(reason)),
            disabled: BTreeMap::new(),
            missing: Vec::new(),
        }
    }
}

/// Reads a library, and chooses its probes.
pub fn plan(opened: &Opened) -> Result<(Facts, Vec<Site>)> {
    let inspection = Inspection::read(&opened.file, &opened.path, opened.runtime)?;
    let symbols: Vec<_> = opened
        .runtime
        .entry_points()
        .iter()
        .map(|entry| entry.symbol)
        .collect();
    let placements = inspection.placements(&symbols);
    let plan = Plan::new(opened.runtime, |symbol| placements.contains_key(symbol));
    ensure!(
        !plan.probes.is_empty() || !plan.disabled.is_empty(),
        "it exports none of the calls that hipleak knows"
    );

    // Two names for one function would count each call twice.
    let mut offsets = BTreeSet::new();
    let sites = plan.probes.iter().map(|&(rule, entry)| Site {
        rule,
        entry,
        placement: placements[entry.symbol].clone(),
    });
    let sites = sites
        .filter(|site| offsets.insert(site.placement.offset))
        .collect();
    let missing = symbols
        .into_iter()
        .filter(|symbol| !inspection.exports(symbol))
        .collect();
    let info = RuntimeInfo {
        runtime: opened.runtime,
        version: inspection.version,
        path: text::printable(opened.path.as_os_str().as_encoded_bytes()),
        build_id: inspection.build_id,
        advisories: inspection.advisories,
    };

    let facts = Facts {
        info,
        content: Some(opened.content),
        status: LibraryStatus::Attached,
        reason: None,
        disabled: plan.disabled,
        missing,
    };
    Ok((facts, sites))
}

/// Probes that come and go together: those of a family of resources, or those of none.
type Group = Option<Resource>;

/// A library file with probes on it.
pub struct Probed {
    pub(super) opened: Opened,
    attacher: Arc<Attacher>,
    sites: BTreeMap<Group, Vec<Site>>,
    links: Arc<Switchboard>,
    pub(super) guard: Guard,
}

/// The probes that are on; `None` once it is closed. It stays locked while any come or go, so
/// that none is left when `close` returns.
struct Switchboard(Mutex<Option<BTreeMap<Group, Links>>>);

impl Probed {
    pub(super) fn attach(opened: Opened, attacher: Arc<Attacher>) -> Result<(Facts, Self)> {
        let (facts, all) = plan(&opened)?;
        let mut sites: BTreeMap<Group, Vec<Site>> = BTreeMap::new();
        for site in all {
            sites.entry(site.entry.family()).or_default().push(site);
        }
        let links = Arc::new(Switchboard(Mutex::new(Some(BTreeMap::new()))));
        let guarded = Arc::clone(&links);
        let probed = Self {
            guard: Guard::start(Arc::clone(&opened.file), opened.content, move || {
                guarded.close();
            })?,
            opened,
            attacher,
            sites,
            links,
        };
        probed
            .sites
            .keys()
            .try_for_each(|&group| probed.put_on(group))?;
        Ok((facts, probed))
    }

    /// The file behind it.
    pub fn content(&self) -> Content {
        self.opened.content
    }

    /// Takes a family's probes off.
    pub fn pause(&self, family: Resource) {
        if let Some(links) = &mut *self.links.lock() {
            links.remove(&Some(family));
        }
    }

    /// Puts a family's probes back.
    pub fn resume(&self, family: Resource) -> Result<()> {
        self.put_on(Some(family))
    }

    fn put_on(&self, group: Group) -> Result<()> {
        if let (Some(links), Some(sites)) = (&mut *self.links.lock(), self.sites.get(&group))
            && !links.contains_key(&group)
        {
            links.insert(
                group,
                self.attacher
                    .attach(&self.opened.file, sites)
                    .context("the kernel refused its probes")?,
            );
        }
        Ok(())
    }

    /// Takes all probes off for good.
    pub(super) fn close(&self) {
        self.links.close();
    }
}

impl Drop for Probed {
    /// Before the guard goes.
    fn drop(&mut self) {
        self.close();
    }
}

impl Switchboard {
    /// Each link waits for a grace period, so they wait together.
    fn close(&self) {
        let mut locked = self.lock();
        let groups = locked.take().unwrap_or_default();
        std::thread::scope(|scope| {
            for links in groups.into_values() {
                // If no thread can be had, the links are dropped here instead.
                let _ = std::thread::Builder::new()
                    .name("detach".into())
                    .spawn_scoped(scope, || drop(links));
            }
        });
    }

    fn lock(&self) -> MutexGuard<'_, Option<BTreeMap<Group, Links>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
