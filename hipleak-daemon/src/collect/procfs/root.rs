//! Files by a path that may be a container's or the host's.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{CWD, FileType, OFlags, fstat};

use super::{Host, ProcessDir, read};

impl Host {
    /// The regular files at `path`: as the process sees it, then under the host's root.
    pub(crate) fn files_at(&self, process: &ProcessDir, path: &Path) -> Vec<File> {
        let path = path.strip_prefix("/").unwrap_or(path);
        let handles = [
            read::open_at(&process.folder, Path::new("root").join(path), OFlags::PATH),
            read::open_at(CWD, self.0.rootfs.join(path), OFlags::PATH),
        ];
        // Merely opening a device can have effects, so look before that.
        let regular = handles.into_iter().flatten().filter(|handle| {
            fstat(handle).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file())
        });
        regular
            .filter_map(|handle| {
                read::open(CWD, format!("/proc/self/fd/{}", handle.as_raw_fd())).ok()
            })
            .collect()
    }
}
