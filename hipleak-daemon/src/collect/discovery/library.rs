//! Opens a runtime library, and chooses its probes. All of this may block.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::catalog::{Plan, Resource, Runtime};
use crate::collect::bpf::Site;
use crate::collect::elf::{self, Inspection};
use crate::collect::procfs;
use crate::model::{Library, LibraryStatus, RuntimeInfo};
use crate::text;

/// The device and inode of an open file.
pub(crate) type FileId = (u64, u64);

/// Tells that two files are one, where overlay mounts give it different devices: its size, and
/// the times of its last write and change to the nanosecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Content {
    size: u64,
    written: (i64, i64),
    changed: (i64, i64),
}

impl Content {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let stat = file.metadata()?;
        Ok(Self {
            size: stat.size(),
            written: (stat.mtime(), stat.mtime_nsec()),
            changed: (stat.ctime(), stat.ctime_nsec()),
        })
    }

    /// Renaming or deleting a file changes it too, but leaves its bytes alone.
    pub(crate) fn was_written_since(self, earlier: Self) -> bool {
        (self.size, self.written) != (earlier.size, earlier.written)
    }
}

/// An open runtime library.
pub struct Opened {
    pub(crate) file: Arc<File>,
    pub(crate) path: PathBuf,
    pub(crate) runtime: Runtime,
    pub(crate) id: FileId,
    pub(crate) content: Content,
    /// The mount that this file, and so any probe on it, keeps busy.
    pub(crate) mount: u64,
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
    pub(crate) fn again(&self) -> Result<Self> {
        // A lease belongs to one opening of a file, and the last guard may not have ended yet.
        let file = File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?;
        Self::new(file.into(), &self.path)?.context("it is no runtime any more")
    }
}

/// What is known of one library file.
#[derive(Clone, Debug)]
pub struct Facts {
    /// What it is.
    pub info: RuntimeInfo,
    /// The file behind it, once it has been opened.
    pub content: Option<Content>,
    /// Whether it is probed.
    pub status: LibraryStatus,
    /// Why it is not.
    pub reason: Option<String>,
    /// Resources that cannot be counted, and why.
    pub disabled: BTreeMap<Resource, String>,
    /// The catalog's entry points that it does not export.
    pub missing: Vec<&'static str>,
}

impl Facts {
    pub(crate) fn describe(&self, processes: u64) -> Library {
        Library {
            runtime: self.info.runtime,
            version: self.info.version.clone(),
            path: self.info.path.clone(),
            status: self.status,
            reason: self.reason.clone(),
            processes,
            disabled: self.disabled.clone(),
        }
    }

    /// A library that is not probed, and of which only the name is known.
    pub(crate) fn unprobed(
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
