//! Finds the host's NVML. No traced process has a say in this.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::thread::CapabilitySet;

use crate::collect::procfs::libraries::Root;

const SONAME: &str = "libnvidia-ml.so.1";
/// NVIDIA builds for glibc only, whose loader has one path on every distribution.
pub const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
/// The GPU operator keeps the driver, with a C library and devices of its own, in this tree.
const DRIVER_CONTAINER: &str = "run/nvidia/driver";

#[derive(Debug, PartialEq, Eq)]
pub struct Library {
    /// The tree to run it in, if not hipleak's own.
    pub root: Option<PathBuf>,
    /// As seen from there.
    pub path: PathBuf,
}

impl Library {
    /// Looks in some of hipleak's own folders, and then in the system's.
    pub fn find(own_folders: &[PathBuf], rootfs: &Path) -> Option<Self> {
        let in_system = |tree: &Path| Self::find_in(tree, Root(tree).system_folders());
        Self::find_in(Path::new("/"), own_folders.iter().cloned())
            .or_else(|| in_system(&rootfs.join(DRIVER_CONTAINER)).filter(|it| it.root.is_some()))
            .or_else(|| in_system(rootfs))
    }

    fn find_in(tree: &Path, folders: impl IntoIterator<Item = PathBuf>) -> Option<Self> {
        let root = Root(tree);
        let path = (folders.into_iter())
            .filter_map(|folder| root.canonical(Path::new("/"), folder.join(SONAME)))
            .find(|path| root.is_library(path) && is_trusted(&root, path))?;
        Some(if can_enter(&root) {
            let root = Some(tree.to_owned());
            Self { root, path }
        } else {
            let path = root.outside(&path);
            Self { root: None, path }
        })
    }
}

/// Whether only root, or hipleak's own user, can have put this file there.
fn is_trusted(root: &Root, path: &Path) -> bool {
    const WRITABLE_BY_ALL: u32 = 0o002;
    const STICKY: u32 = 0o1000;
    let owners = [0, rustix::process::geteuid().as_raw()];
    path.ancestors().all(|part| {
        root.outside(part).metadata().is_ok_and(|status| {
            let is_open = status.mode() & WRITABLE_BY_ALL != 0;
            let is_sticky = status.is_dir() && status.mode() & STICKY != 0;
            owners.contains(&status.uid()) && (!is_open || is_sticky)
        })
    })
}

fn can_enter(root: &Root) -> bool {
    let loader = root.canonical(Path::new("/"), LOADER);
    root.0 != Path::new("/")
        && loader.is_some_and(|loader| root.is_library(&loader))
        && root.0.join("proc/self").exists()
        && rustix::thread::capabilities(None)
            .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_CHROOT))
}
