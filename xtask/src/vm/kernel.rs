//! The kernels that a guest can boot.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result};
use clap::ValueEnum;
use hipleak_testbed::debian::{Dependencies, Suite, unpack};

use crate::chore::output;

/// What containers need, wherever it is a module.
const MODULES: [&str; 2] = ["overlay.ko*", "fuse.ko*"];

#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    Debian(Debian),
    Image(PathBuf),
}

/// The cloud flavour has `NVMe` and ext4 built in, so it needs no initramfs.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Debian {
    /// Debian 11's, which is too old
    #[value(name = "5.10")]
    V5_10,
    /// Debian 12's, with perf links
    #[value(name = "6.1")]
    V6_1,
    /// Debian 13's, with multi-uprobe links
    #[value(name = "6.12")]
    V6_12,
    /// A backport, whose verifier gives up sooner. It runs only if named, as Debian may drop it
    #[value(name = "6.18")]
    V6_18,
}

/// The parts of a kernel that the guest needs.
pub struct Files {
    pub image: PathBuf,
    pub initrd: Option<PathBuf>,
    pub modules: Vec<PathBuf>,
}

impl Kernel {
    pub fn is_too_old(&self) -> bool {
        *self == Self::Debian(Debian::V5_10)
    }

    /// `initrd` and `modules` are for an image; Debian's kernels bring what they need.
    pub fn files(&self, initrd: Option<&Path>, modules: Option<&Path>) -> Result<Files> {
        match self {
            Self::Debian(debian) => debian.fetch(),
            Self::Image(image) => Ok(Files {
                image: image.clone(),
                initrd: initrd.map(Path::to_owned),
                modules: modules.map_or(Ok(Vec::new()), modules_in)?,
            }),
        }
    }
}

impl Debian {
    pub const SUPPORTED: [Self; 2] = [Self::V6_1, Self::V6_12];

    fn fetch(self) -> Result<Files> {
        // The package of a suite's newest kernel is empty, and depends on the real one.
        let newest = ("linux-image-cloud-amd64", Dependencies::All);
        let backport = ("linux-image-6.18.15+deb13-cloud-amd64", Dependencies::None);
        let (suite, (package, dependencies), modules) = match self {
            Self::V5_10 => (Suite::Bullseye, newest, "lib/modules"),
            Self::V6_1 => (Suite::Bookworm, newest, "lib/modules"),
            Self::V6_12 => (Suite::Trixie, newest, "usr/lib/modules"),
            Self::V6_18 => (Suite::TrixieBackports, backport, "usr/lib/modules"),
        };
        let root = unpack(suite, &[package], dependencies)?;
        let version = self.version();
        Ok(Files {
            image: entry(&root.join("boot"), &format!("vmlinuz-{version}."))?,
            initrd: None,
            modules: modules_in(&root.join(modules))?,
        })
    }

    fn version(self) -> String {
        let value = self.to_possible_value().expect("no variant is skipped");
        value.get_name().to_owned()
    }
}

fn entry(dir: &Path, prefix: &str) -> Result<PathBuf> {
    let mut entries = fs::read_dir(dir)?.flatten();
    let found = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    Ok(found
        .with_context(|| format!("{} has no {prefix}*", dir.display()))?
        .path())
}

fn modules_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut modules = Vec::new();
    for name in MODULES {
        let found = output(Command::new("find").arg(dir.join("")).args(["-name", name]))?;
        modules.extend(found.lines().map(PathBuf::from));
    }
    Ok(modules)
}

impl FromStr for Kernel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match Debian::from_str(text, false) {
            Ok(debian) => Ok(Self::Debian(debian)),
            Err(_) if Path::new(text).is_file() => Ok(Self::Image(text.into())),
            Err(_) => Err("give 5.10, 6.1, 6.12, 6.18, or the path of a kernel's image"),
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Debian(debian) => write!(f, "linux-{}", debian.version()),
            Self::Image(image) => image.file_name().unwrap_or_default().display().fmt(f),
        }
    }
}
