//! `cargo xtask vm`: checks hipleak on Debian's kernels, under real systemd, in qemu.
//!
//! Each check is one boot. Its steps are a script in `guest/`.

mod disk;
mod job;
mod kernel;
mod probes;
mod qemu;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::chore::workspace;
use crate::package;
use job::Job;
use kernel::Kernel;

/// What to run, and where.
#[derive(clap::Args)]
pub struct Args {
    /// Boot only these kernels
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Kernel>,
    /// Run only these checks
    #[arg(long, value_delimiter = ',', conflicts_with = "command")]
    check: Vec<Check>,
    /// Run only the probe tests whose names contain one of these, instead of the usual set
    #[arg(long, value_name = "TEXT", value_delimiter = ',', conflicts_with_all = ["check", "command"])]
    filter: Vec<String>,
    /// Use an optimised binary, as the packages do
    #[arg(long)]
    release: bool,
    /// A shell command to run as root instead of the checks. It finds `hipleak`, and `workload`,
    /// which runs on the null GPU and the libraries $HSA and $HIP
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Check {
    /// The .deb and its confined unit, from installation to removal
    Service,
    /// The .rpm, the tarball and the container image
    Formats,
    /// A kernel that is too old is refused
    OldKernel,
    /// A kernel in lockdown is refused
    Lockdown,
    /// The probe tests
    Probes,
}

impl Check {
    fn kernels(self) -> &'static [Kernel] {
        match self {
            Self::Service | Self::Probes => &[Kernel::V6_1, Kernel::V6_12, Kernel::V6_18],
            Self::Formats | Self::Lockdown => &[Kernel::V6_12],
            Self::OldKernel => &[Kernel::V5_10],
        }
    }

    fn job(self, hipleak: &Path, args: &Args) -> Result<Job> {
        let with_packages = |script, pack: fn(&Path, &Path) -> Result<()>| {
            let dist = workspace().join("target/vm/dist");
            pack(hipleak, &dist)?;
            Job::new(script).share_at(&dist, "/dist").with_workload()
        };
        let refusal = |cause| Job::new(format!("bash refusal.sh {cause}")).with_hipleak(hipleak);
        match self {
            Self::Service => with_packages("bash service.sh", package::pack_deb),
            Self::Formats => with_packages("bash formats.sh", package::pack),
            Self::OldKernel => Ok(refusal("5.15")),
            Self::Lockdown => Ok(refusal("lockdown").in_lockdown("confidentiality")),
            Self::Probes => probes::job(hipleak, args.profile(), &args.filter),
        }
    }
}

impl Args {
    fn profile(&self) -> &'static str {
        if self.release { "release" } else { "dev" }
    }

    fn checks(&self) -> &[Check] {
        match (&self.filter[..], &self.check[..]) {
            ([_, ..], _) => &[Check::Probes],
            ([], []) => Check::value_variants(),
            ([], chosen) => chosen,
        }
    }

    fn wants(&self, kernel: Kernel) -> bool {
        self.kernel.contains(&kernel) || (self.kernel.is_empty() && kernel != Kernel::V6_18)
    }
}

pub fn run(args: &Args) -> Result<()> {
    // A copy, because cargo replaces its own whenever it builds tests.
    let hipleak = workspace().join("target/vm/hipleak");
    package::install(&package::build_static(args.profile())?, &hipleak)?;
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
    let kernels = if args.kernel.is_empty() {
        &Kernel::SUPPORTED[..]
    } else {
        &args.kernel
    };
    for &kernel in kernels {
        let status = qemu::boot(kernel, &job)?;
        ensure!(
            status == 0,
            "the command exited with {status} on Linux {kernel}"
        );
    }
    Ok(())
}

fn run_checks(hipleak: &Path, args: &Args) -> Result<()> {
    let mut results = Vec::new();
    for &check in args.checks() {
        let kernels: Vec<_> = check.kernels().iter().filter(|&&k| args.wants(k)).collect();
        if kernels.is_empty() {
            continue;
        }
        let job = check.job(hipleak, args)?;
        for &kernel in kernels {
            eprintln!("\n== {check:?} on Linux {kernel}");
            let start = Instant::now();
            let passed = qemu::boot(kernel, &job)? == 0;
            results.push((
                passed,
                format!("{check:?} on Linux {kernel}"),
                start.elapsed(),
            ));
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
