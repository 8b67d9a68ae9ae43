//! Facts about the running kernel, and about hipleak's standing with it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::thread::CapabilitySet;
use rustix::time::{ClockId, clock_gettime};

use super::process::ticks_to_seconds;
use super::{Host, read};
use crate::text::printable;

impl Host {
    /// An id that changes with every boot.
    pub fn boot_id(&self) -> io::Result<String> {
        let text = read::file(self.0.procfs.join("sys/kernel/random/boot_id"))?;
        Ok(printable(text.trim_ascii()))
    }

    /// The host's name. A container has one of its own, so there the host's file is preferred.
    pub(crate) fn hostname(&self) -> String {
        let in_container = self.0.rootfs != Path::new("/");
        (in_container.then(|| first_word(self.0.rootfs.join("etc/hostname"))))
            .flatten()
            .filter(|name| !name.starts_with("localhost"))
            .or_else(|| first_word(self.0.procfs.join("sys/kernel/hostname")))
            .unwrap_or_default()
    }

    /// As `uname -r` prints it.
    pub(crate) fn kernel_release(&self) -> String {
        first_word(self.0.procfs.join("sys/kernel/osrelease")).unwrap_or_default()
    }

    /// A process's start in Unix seconds. A later step of the clock does not move it.
    pub fn started_at(&self, start_ticks: u64) -> f64 {
        let booted_at = self.0.booted_at.get_or_init(|| {
            let now = |clock| clock_gettime(clock).tv_sec as f64;
            (self.boot_time()).unwrap_or_else(|| now(ClockId::Realtime) - now(ClockId::Boottime))
        });
        booted_at + ticks_to_seconds(start_ticks)
    }

    fn boot_time(&self) -> Option<f64> {
        let mut seconds = None;
        read::each_line(read::open(CWD, self.0.procfs.join("stat")).ok()?, |line| {
            seconds = seconds.or(line.strip_prefix(b"btime ").and_then(read::decimal::<u64>));
        })
        .ok()?;
        seconds.map(|seconds| seconds as f64)
    }

    /// The inode of hipleak's own PID namespace.
    pub fn pid_namespace(&self) -> io::Result<u64> {
        let namespace = fs::metadata(self.0.procfs.join("self/ns/pid"))
            .or_else(|_| fs::metadata("/proc/self/ns/pid"))?;
        Ok(namespace.ino())
    }

    /// The lockdown mode, `integrity` or `confidentiality`, if the kernel is in one.
    pub fn lockdown(&self) -> Option<String> {
        let modes = read::file(self.0.sysfs.join("kernel/security/lockdown")).ok()?;
        let (mode, _) = read::split(read::split(&modes, "[")?.1, "]")?;
        (mode != b"none").then(|| printable(mode))
    }

    /// The capabilities that hipleak needs and lacks, named like `CAP_SYS_ADMIN`.
    pub fn missing_capabilities(&self) -> Vec<&'static str> {
        let held = rustix::thread::capabilities(None);
        missing_from(held.map_or(CapabilitySet::empty(), |sets| sets.effective))
    }
}

fn first_word(path: PathBuf) -> Option<String> {
    let text = read::file(path).ok()?;
    let lines = read::lines(&text).filter(|line| !line.starts_with(b"#"));
    lines.flat_map(read::words).next().map(printable)
}

fn missing_from(held: CapabilitySet) -> Vec<&'static str> {
    // Overriding permissions includes reading in spite of them.
    let read_anything = CapabilitySet::DAC_READ_SEARCH | CapabilitySet::DAC_OVERRIDE;
    [
        ("CAP_SYS_ADMIN", CapabilitySet::SYS_ADMIN),
        ("CAP_SYS_PTRACE", CapabilitySet::SYS_PTRACE),
        ("CAP_DAC_READ_SEARCH", read_anything),
    ]
    .into_iter()
    .filter_map(|(name, any)| (!held.intersects(any)).then_some(name))
    .collect()
}

/// The id of the mount through which a file was opened, as `mountinfo` lists it.
pub fn mount_id(file: &File) -> io::Result<u64> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = rustix::fs::statx(file, "", flags, StatxFlags::MNT_ID)?;
    if status.stx_mask & StatxFlags::MNT_ID.bits() == 0 {
        return Err(io::ErrorKind::Unsupported.into());
    }
    Ok(status.stx_mnt_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_default_root_lacks_two_capabilities() {
        let held = CapabilitySet::CHOWN | CapabilitySet::DAC_OVERRIDE;
        assert_eq!(missing_from(held), ["CAP_SYS_ADMIN", "CAP_SYS_PTRACE"]);
        assert!(missing_from(CapabilitySet::all()).is_empty());
    }
}
