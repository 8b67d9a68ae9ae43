//! One test's own copy of HSA and HIP, on the null GPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::cache;
use super::debian::search_path;
use super::release::{Installed, Release};

/// A private copy of a release's two runtime libraries, deleted on drop.
///
/// Probes attach to files, so a daemon that is given this copy sees no other test's processes.
#[derive(Debug)]
pub struct Rocm {
    release: Release,
    pub(super) installed: Installed,
    dir: TempDir,
}

impl Rocm {
    /// A copy of the selected release. Panics if it cannot be set up.
    pub fn selected() -> Self {
        let copy = Release::selected().and_then(Self::copy);
        copy.unwrap_or_else(|error| panic!("{error:#}"))
    }

    /// A copy of `release`.
    pub fn copy(release: Release) -> Result<Self> {
        let rocm = Self {
            release,
            installed: release.install()?,
            dir: cache::scratch()?,
        };
        fs::copy(&rocm.installed.hsa, rocm.hsa())?;
        fs::copy(&rocm.installed.hip, rocm.hip())?;
        Ok(rocm)
    }

    /// Its release.
    pub fn release(&self) -> Release {
        self.release
    }

    /// The folder of the copy, where a test may keep other files too.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The copy of libhsa-runtime64.
    pub fn hsa(&self) -> PathBuf {
        self.copy_of(&self.installed.hsa)
    }

    /// The copy of libamdhip64.
    pub fn hip(&self) -> PathBuf {
        self.copy_of(&self.installed.hip)
    }

    /// Both, for [`crate::DaemonBuilder::libraries`].
    pub fn libraries(&self) -> [PathBuf; 2] {
        [self.hsa(), self.hip()]
    }

    /// The path of `programs/rocm/NAME.c`, built. Panics if it does not build.
    pub fn program(&self, name: &str) -> PathBuf {
        let program = self.release.program(name);
        program.unwrap_or_else(|error| panic!("{error:#}"))
    }

    /// A command that runs one of those programs on this copy and the null GPU.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.program(name));
        command.envs(self.environment(&[]));
        command
    }

    /// The same with `sigcount.so`, the independent count of signal calls.
    pub fn counted(&self, name: &str) -> Command {
        let mut command = Command::new(self.program(name));
        command.envs(self.environment(&["sigcount"]));
        command
    }

    /// The variables that put a program on this copy and the null GPU, with more `preloads`.
    ///
    /// They bring in the release's own C library, which the host's programs may not survive. To
    /// start a program through one of those, pass them as arguments of `env`.
    pub fn environment(&self, preloads: &[&str]) -> Vec<(&'static str, std::ffi::OsString)> {
        let preloads = ["nullgpu"].iter().chain(preloads);
        vec![
            ("LD_LIBRARY_PATH", search_path(self.library_dirs())),
            ("LD_PRELOAD", search_path(preloads.map(|p| self.program(p)))),
            ("HSA_ENABLE_SDMA", "0".into()),
            ("AMD_COMGR_CACHE_DIR", self.dir().join("comgr").into()),
        ]
    }

    pub(super) fn library_dirs(&self) -> Vec<PathBuf> {
        [&[self.dir().to_owned()], &*self.installed.library_dirs].concat()
    }

    fn copy_of(&self, library: &Path) -> PathBuf {
        self.dir().join(library.file_name().unwrap_or_default())
    }
}
