//! Debian's kernels. The cloud flavour has `NVMe` and ext4 built in, so it needs no initramfs.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use hipleak_testbed::debian::{Dependencies, Suite, unpack};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Kernel {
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
    /// The folder of the overlay file system's module.
    pub overlayfs: PathBuf,
}

impl Kernel {
    pub const SUPPORTED: [Self; 2] = [Self::V6_1, Self::V6_12];

    pub fn fetch(self) -> Result<Files> {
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
        Ok(Files {
            image: entry(&root.join("boot"), &format!("vmlinuz-{self}."))?,
            overlayfs: entry(&root.join(modules), &format!("{self}."))?.join("kernel/fs/overlayfs"),
        })
    }
}

fn entry(dir: &Path, prefix: &str) -> Result<PathBuf> {
    let mut entries = fs::read_dir(dir)?.flatten();
    let found = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    Ok(found
        .with_context(|| format!("{} has no {prefix}*", dir.display()))?
        .path())
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
