//! Finds the runtime libraries that are installed or mapped, and reads them. It attaches nothing.

pub mod inventory;
pub(crate) mod library;
pub mod mmap_events;

use std::path::{Path, PathBuf};

pub use library::{Content, Facts};
use wildmatch::WildMatch;

use self::library::Opened;
use crate::catalog::Runtime;
use crate::collect::procfs::Host;

/// Which libraries to probe.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Files to probe from the start, and for as long as hipleak runs.
    pub libraries: Vec<PathBuf>,
    /// Folders whose runtimes are probed in the same way, if they can be.
    pub folders: Vec<PathBuf>,
    /// Whether to probe other copies too: the system's, and all that processes map.
    pub discover: bool,
    /// Runtimes to leave alone.
    pub disabled_runtimes: Vec<Runtime>,
    /// Paths to leave alone.
    pub excluded_paths: Vec<WildMatch>,
    /// If set, only processes that descend from this one are looked at.
    pub ancestor: Option<u32>,
}

impl Options {
    pub(crate) fn system_libraries(&self, host: &Host) -> Vec<PathBuf> {
        if self.discover {
            host.system_libraries()
        } else {
            Vec::new()
        }
    }

    /// Why a library is to be left alone, if it is.
    pub(crate) fn exclusion(&self, opened: &Opened) -> Option<&'static str> {
        let path = opened.path.to_string_lossy();
        if self.disabled_runtimes.contains(&opened.runtime) {
            Some("--disable-runtime names its runtime")
        } else {
            self.excluded_paths
                .iter()
                .any(|pattern| pattern.matches(&path))
                .then_some("--exclude-library matches its path")
        }
    }
}

/// The runtime that a file is named like.
pub(crate) fn named_runtime(path: &Path) -> Option<Runtime> {
    Runtime::of_library(&crate::collect::elf::file_name(path))
}
