//! `cargo xtask vm`: checks hipleak under real systemd, Kubernetes and Slurm, in qemu.
//!
//! Each check is one boot. Its steps are a script in `guest/`.

mod check;
mod disk;
mod job;
mod kernel;
mod probes;
mod qemu;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::chore::workspace;
use crate::release;
use check::Check;
use job::Job;
use kernel::{Debian, Kernel};

/// What to run, and where.
#[derive(clap::Args)]
pub struct Args {
    /// Boot only these kernels: Debian's 5.10, 6.1, 6.12 or 6.18, or the path of any image
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Kernel>,
    /// An initramfs, for an image that lacks `NVMe` or ext4
    #[arg(long, value_name = "FILE", requires = "kernel")]
    initrd: Option<PathBuf>,
    /// The modules of an image that lacks overlayfs or FUSE
    #[arg(long, value_name = "DIR", requires = "kernel")]
    modules: Option<PathBuf>,
    /// Run only these checks
    #[arg(long, value_delimiter = ',', conflicts_with = "command")]
    check: Vec<Check>,
    /// Run only the probe tests whose names contain one of these, instead of the usual set
    #[arg(long, value_name = "TEXT", value_delimiter = ',', conflicts_with_all = ["check", "command"])]
    filter: Vec<String>,
    /// An earlier release's .deb, for the check `upgrade`
    #[arg(long, value_name = "FILE")]
    upgrade_from: Option<PathBuf>,
    /// Use an optimised binary, as the packages do
    #[arg(long)]
    release: bool,
    /// Use this static binary, and build none
    #[arg(long, value_name = "FILE", conflicts_with = "release")]
    hipleak: Option<PathBuf>,
    /// A shell command to run as root instead of the checks. It finds `hipleak`, and `workload`,
    /// which runs on the null GPU and the libraries $HSA and $HIP
    #[arg(last = true)]
    command: Vec<String>,
}

impl Args {
    fn profile(&self) -> &'static str {
        if self.release { "release" } else { "dev" }
    }

    fn checks(&self) -> Vec<Check> {
        let possible = |&check: &Check| check != Check::Upgrade || self.upgrade_from.is_some();
        let all = Check::value_variants().iter().copied();
        match (&self.filter[..], &self.check[..]) {
            ([_, ..], _) => vec![Check::Probes],
            ([], []) => all.filter(possible).collect(),
            ([], chosen) => chosen.into(),
        }
    }

    /// The kernels that were named, else the `usual` ones.
    fn kernels(&self, usual: &[Debian]) -> Vec<Kernel> {
        match &self.kernel[..] {
            [] => usual.iter().copied().map(Kernel::Debian).collect(),
            named => named.into(),
        }
    }

    fn boot(&self, kernel: &Kernel, job: &Job, name: &str) -> Result<u8> {
        let files = kernel.files(self.initrd.as_deref(), self.modules.as_deref())?;
        qemu::boot(&files, job, &format!("{name}-{kernel}"))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let built = match &args.hipleak {
        Some(given) => given.clone(),
        None => release::build_static(args.profile())?,
    };
    // A copy, because cargo replaces its own whenever it builds tests.
    let hipleak = workspace().join("target/vm/hipleak");
    release::install(&built, &hipleak)?;
    if args.command.is_empty() {
        run_checks(&hipleak, args)
    } else {
        run_command(&hipleak, args)
    }
}

fn run_command(hipleak: &Path, args: &Args) -> Result<()> {
    let job = Job::new(args.command.join(" "))
        .with_hipleak(hipleak)
        .with_workload()?;
    for kernel in args.kernels(&Debian::SUPPORTED) {
        let status = args.boot(&kernel, &job, "command")?;
        ensure!(status == 0, "the command exited with {status} on {kernel}");
    }
    Ok(())
}

fn run_checks(hipleak: &Path, args: &Args) -> Result<()> {
    let mut results = Vec::new();
    for check in args.checks() {
        let mut kernels = args.kernels(check.usual_kernels());
        kernels.retain(|kernel| kernel.is_too_old() == (check == Check::OldKernel));
        if kernels.is_empty() {
            continue;
        }
        let job = check.job(hipleak, args)?;
        for kernel in kernels {
            let name = format!("{check:?} on {kernel}");
            eprintln!("\n== {name}");
            let start = Instant::now();
            let passed = args.boot(&kernel, &job, &format!("{check:?}"))? == 0;
            results.push((passed, name, start.elapsed()));
        }
    }
    ensure!(
        !results.is_empty(),
        "none of these checks runs on these kernels"
    );
    eprintln!();
    for (passed, name, took) in &results {
        let result = if *passed { "ok" } else { "FAILED" };
        eprintln!("{result:6} {name} ({} s)", took.as_secs());
    }
    ensure!(results.iter().all(|(passed, ..)| *passed), "a check failed");
    Ok(())
}
