//! Tests on fixture trees in the kernel's formats, and in `live` on the running kernel.

mod damage;
mod kernel_log;
mod limits;
mod live;
mod process;
mod signal_pool;
mod system;
mod workload;

use std::fmt::Display;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::{Host, ProcessDir};

pub const PID: u32 = 4242;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A root folder with `proc` and `sys` in it, and the process [`PID`].
pub struct Tree(tempfile::TempDir);

impl Tree {
    pub fn new() -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        tree.write_own("stat", stat(b"python", 'S', 0x40_0100));
        tree
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(path)
    }

    /// The same, with its folder made.
    pub fn prepare(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        fs::write(self.prepare(path), content).unwrap();
    }

    pub fn write_own(&self, name: &str, content: impl AsRef<[u8]>) {
        self.write(format!("proc/{PID}/{name}"), content);
    }

    /// Files of one line each.
    pub fn set(&self, folder: &str, files: &[(&str, &dyn Display)]) {
        for (name, value) in files {
            self.write(format!("{folder}/{name}"), format!("{value}\n"));
        }
    }

    pub fn link(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        symlink(target, self.prepare(path)).unwrap();
    }

    pub fn meminfo(&self, available: u64, swap: u64) {
        let (available, swap) = (available >> 10, swap >> 10);
        let text = format!(
            "MemTotal:       131072000 kB\nMemFree:            1024 kB\nMemAvailable:   {available:8} kB\n\
             SwapCached:            0 kB\nSwapTotal:      16777216 kB\nSwapFree:       {swap:8} kB\n"
        );
        self.write("proc/meminfo", text);
    }

    pub fn host(&self) -> Host {
        Host::new(self.path("proc"), self.path("sys"), self.path(""))
    }

    pub fn process(&self) -> ProcessDir {
        self.host().process(PID).unwrap()
    }
}

fn stat(comm: &[u8], state: char, flags: u32) -> Vec<u8> {
    let rest = format!(
        ") {state} 77 {PID} {PID} 0 -1 {flags} 9512 0 3 0 1200 350 7 9 20 0 4 0 123456 8749056 1290 \
         18446744073709551615 1 1 0 0 0 0 0 0 0 0 0 0 17 1 0 0 0 0 0 0 0 0 0 0 0 0 0\n"
    );
    [format!("{PID} (").as_bytes(), comm, rest.as_bytes()].concat()
}

const STATUS: &str = "Name:\tRssAnon: 1 kB\nState:\tS (sleeping)\nVmRSS:\t  900000 kB\n\
                      RssAnon:\t    2048 kB\nRssFile:\t  897952 kB\nVmSwap:\t    1024 kB\n";
