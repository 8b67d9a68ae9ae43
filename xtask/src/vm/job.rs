//! What a guest runs, and the host's files that it needs for that.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use hipleak_testbed::Release;

use crate::chore::{output, workspace};
use crate::release::put;

/// A shell command. It runs as root, in a copy of the folder `guest/`.
#[derive(Clone)]
pub struct Job {
    command: String,
    exports: Vec<String>,
    /// Where a file or folder is on the host, and where the guest finds its copy.
    shares: Vec<(PathBuf, PathBuf)>,
    /// The kernel's lockdown mode.
    pub lockdown: &'static str,
    /// Under emulation, the guest's clock gives an instruction 2 to this power of nanoseconds.
    pub slowness: u8,
}

impl Job {
    pub fn new(command: impl Into<String>) -> Self {
        Self {
            command: command.into(),
            exports: Vec::new(),
            shares: Vec::new(),
            // As under Secure Boot.
            lockdown: "integrity",
            slowness: 3,
        }
    }

    pub fn in_lockdown(self, lockdown: &'static str) -> Self {
        Self { lockdown, ..self }
    }

    /// For programs that expect a real processor's speed, such as Kubernetes.
    pub fn at_full_speed(self) -> Self {
        Self {
            slowness: 0,
            ..self
        }
    }

    pub fn export(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.exports
            .push(format!("export {name}={}\n", quote(value)));
        self
    }

    /// Gives the guest a copy at the same path.
    pub fn share(self, path: &Path) -> Self {
        self.share_at(path, path)
    }

    pub fn share_at(mut self, host: &Path, guest: impl Into<PathBuf>) -> Self {
        self.shares.push((host.to_owned(), guest.into()));
        self
    }

    pub fn with_hipleak(self, hipleak: &Path) -> Self {
        self.share_at(hipleak, "/usr/local/bin/hipleak")
    }

    /// Adds a conda environment, last on the guest's `PATH`.
    pub fn with_programs(mut self, prefix: &Path) -> Self {
        let programs = quote(prefix.join("bin"));
        self.exports.push(format!("PATH=$PATH:{programs}\n"));
        self.share(prefix)
    }

    /// Adds ROCm, the null GPU and the workload, for `guest/workload`.
    pub fn with_workload(self) -> Result<Self> {
        let release = Release::default();
        let rocm = release.install()?;
        let (workload, nullgpu) = (release.program("workload")?, release.program("nullgpu")?);
        let job = rocm
            .library_dirs
            .iter()
            .fold(self, |job, dir| job.share(dir));
        Ok(job
            .share_at(&workload, "/opt/testbed/workload")
            .share_at(&nullgpu, "/opt/testbed/nullgpu.so")
            .export(
                "ROCM_LIBRARY_PATH",
                std::env::join_paths(&rocm.library_dirs)?,
            )
            .export("HSA", &rocm.hsa)
            .export("HIP", &rocm.hip))
    }

    /// Fills `dir` with what `guest/start.sh` expects on the job's disk.
    pub fn lay_out(&self, dir: &Path) -> Result<()> {
        put(
            &dir.join("run.sh"),
            self.exports.concat() + &self.command + "\n",
        )?;
        link_or_copy(&workspace().join("xtask/src/vm/guest"), &dir.join("guest"))?;
        let mut places = Vec::new();
        for (host, guest) in &self.shares {
            link_or_copy(host, &dir.join("shares").join(guest.strip_prefix("/")?))?;
            places.push(format!("{}\n", guest.display()));
        }
        put(&dir.join("shares.txt"), places.concat())
    }
}

/// One word for the shell.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    format!(
        "'{}'",
        word.as_ref().to_string_lossy().replace('\'', r"'\''")
    )
}

/// Hard links spare copying a gigabyte, but cannot leave their file system.
fn link_or_copy(from: &Path, to: &Path) -> Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    let copy = |how| output(Command::new("cp").args(["-aT", how]).arg(from).arg(to));
    copy("--link")
        .or_else(|_| copy("--remove-destination"))
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shell_reads_a_quoted_word_back() {
        let word = "it's $HOME, \"a b\" `id`\n\\";
        let script = format!("printf %s {}", quote(word));
        assert_eq!(
            output(Command::new("sh").args(["-c", &script])).unwrap(),
            word
        );
    }
}
