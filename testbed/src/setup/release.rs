//! The ROCm releases that the testbed can fetch.

use std::fmt;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};

use super::cache;
use super::compile::Toolchain;
use super::debian::{Dependencies, Root, Suite, unpack};

/// A ROCm release, by its HIP version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Release {
    /// Debian 12's. Its headers serve every release.
    #[default]
    V5_2_3,
    /// Debian 13's.
    V5_7_1,
    /// conda-forge's, which needs micromamba.
    V6_3_3,
    /// Debian unstable's.
    V6_4_3,
    /// Debian experimental's.
    V7_2_4,
}

/// Where a release's files are in the cache. Tests trace a [`crate::Rocm`] copy instead.
#[derive(Clone, Debug)]
pub struct Installed {
    /// libhsa-runtime64, by its SONAME.
    pub hsa: PathBuf,
    /// libamdhip64, by its SONAME.
    pub hip: PathBuf,
    /// The folders of these two and of what they need.
    pub library_dirs: Vec<PathBuf>,
    pub(super) loader: Option<PathBuf>,
}

impl Release {
    /// Every release, oldest first.
    pub const ALL: [Self; 5] = [
        Self::V5_2_3,
        Self::V5_7_1,
        Self::V6_3_3,
        Self::V6_4_3,
        Self::V7_2_4,
    ];

    /// The variable that selects the release for tests.
    pub const VARIABLE: &str = "HIPLEAK_TEST_ROCM";

    /// The release that `HIPLEAK_TEST_ROCM` names, else the default.
    pub fn selected() -> Result<Self> {
        let version = std::env::var(Self::VARIABLE);
        version.map_or(Ok(Self::default()), |v| v.parse().context(Self::VARIABLE))
    }

    /// Its version, such as `5.2.3`.
    pub fn version(self) -> &'static str {
        match self {
            Self::V5_2_3 => "5.2.3",
            Self::V5_7_1 => "5.7.1",
            Self::V6_3_3 => "6.3.3",
            Self::V6_4_3 => "6.4.3",
            Self::V7_2_4 => "7.2.4",
        }
    }

    /// Fetches it, unless it is in the cache.
    pub fn install(self) -> Result<Installed> {
        let (major, minor) = (&self.version()[..1], &self.version()[..3]);
        let hip_package = format!("libamdhip64-{major}");
        let packages = [&hip_package, "libhsa-runtime64-1"];
        let from = |suite| unpack(suite, &packages, Dependencies::All);
        let parts = |root: Root| (root.library_dirs(), root.loader());
        let (library_dirs, loader) = match self {
            Self::V5_2_3 => parts(sysroot()?),
            Self::V5_7_1 => parts(from(Suite::Trixie)?),
            Self::V6_3_3 => (vec![self.install_from_conda()?.join("lib")], None),
            Self::V6_4_3 => parts(from(Suite::Sid)?),
            Self::V7_2_4 => parts(from(Suite::Experimental)?),
        };
        let hip = library_dirs[0].join(format!("libamdhip64.so.{major}"));
        let file = fs::read_link(&hip).unwrap_or_default();
        anyhow::ensure!(
            file.to_string_lossy().contains(&format!(".so.{minor}.")),
            "ROCm {self} is no longer on offer: its source now has {}",
            file.display()
        );
        Ok(Installed {
            hsa: library_dirs[0].join("libhsa-runtime64.so.1"),
            hip,
            library_dirs,
            loader,
        })
    }

    /// Builds `programs/rocm/NAME.c` or `.cpp` against this release.
    pub fn program(self, name: &str) -> Result<PathBuf> {
        self.toolchain()?.build(name)
    }

    fn install_from_conda(self) -> Result<PathBuf> {
        let [hsa, hip] = ["rocr-runtime", "hip-runtime-amd"].map(|name| format!("{name}={self}"));
        super::conda::install("rocm", &[&hsa, &hip])
    }

    pub(super) fn toolchain(self) -> Result<Toolchain> {
        let (sysroot, installed) = (sysroot()?, self.install()?);
        let libdrm = sysroot.join("usr/include/libdrm");
        // <linux/kfd_ioctl.h> includes <drm/drm.h>, which Debian keeps under another name.
        let aliases = cache::provide("include", &libdrm, |dir| {
            Ok(symlink(&libdrm, dir.join("drm"))?)
        })?;
        Ok(Toolchain {
            folder: "rocm",
            sysroot,
            flags: vec![
                "-D__HIP_PLATFORM_AMD__".into(),
                "-isystem".into(),
                libdrm.into(),
                "-isystem".into(),
                aliases.into(),
            ],
            libraries: vec![installed.hip, installed.hsa],
            loader: installed.loader,
        })
    }
}

fn sysroot() -> Result<Root> {
    let packages = [
        "libamdhip64-dev",
        "libhsa-runtime-dev",
        "libdrm-dev",
        "libc6-dev",
    ];
    unpack(Suite::Bookworm, &packages, Dependencies::All)
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.version())
    }
}

impl FromStr for Release {
    type Err = anyhow::Error;

    fn from_str(version: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|r| r.version() == version);
        known.ok_or_else(|| {
            let all = Self::ALL.map(Self::version).join(", ");
            anyhow!("the testbed has no ROCm {version}; choose one of {all}")
        })
    }
}
