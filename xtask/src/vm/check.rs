//! The checks, and what each needs in its guest.

use std::path::Path;

use anyhow::{Context, Result};
use hipleak_testbed::conda;

use super::job::Job;
use super::kernel::Debian;
use super::{Args, probes};
use crate::chore::workspace;
use crate::release::{self, pack, pack_deb};

const KUBERNETES: [&str; 4] = [
    "kubernetes-server=1.34",
    "kubernetes-node=1.34",
    "kubernetes-client=1.34",
    "etcd",
];

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Check {
    /// The .deb and its confined unit, from installation to removal
    Service,
    /// The .rpm, the tarball and the container image
    Formats,
    /// An earlier .deb is upgraded in mid-leak
    Upgrade,
    /// A unit is restarted before the kernel kills it
    Restart,
    /// From `helm install` to a page, its report and a restarted container
    Kubernetes,
    /// From an array task in Apptainer to a page, its report and a drained node
    Slurm,
    /// A kernel that is too old is refused
    OldKernel,
    /// A kernel in lockdown is refused
    Lockdown,
    /// The probe tests
    Probes,
}

impl Check {
    pub fn usual_kernels(self) -> &'static [Debian] {
        match self {
            Self::Service | Self::Probes => &Debian::SUPPORTED,
            Self::OldKernel => &[Debian::V5_10],
            _ => &[Debian::V6_12],
        }
    }

    pub fn job(self, hipleak: &Path, args: &Args) -> Result<Job> {
        let with_packages = |script, pack: fn(&Path, &Path) -> Result<()>| {
            let dist = workspace().join("target/vm/dist");
            pack(hipleak, &dist)?;
            let job = Job::new(format!("bash {script}"));
            job.share_at(&dist, "/dist").with_workload()
        };
        let refusal = |cause| Job::new(format!("bash refusal.sh {cause}")).with_hipleak(hipleak);
        Ok(match self {
            Self::Service => with_packages("service.sh", pack_deb)?,
            Self::Formats => with_packages("formats.sh", pack)?,
            Self::Upgrade => {
                let earlier = args.upgrade_from.as_ref();
                let earlier = earlier.context("name the earlier .deb with --upgrade-from")?;
                with_packages("upgrade.sh", pack_deb)?.share_at(earlier, "/opt/earlier.deb")
            }
            Self::Restart => with_packages("restart.sh", pack_deb)?.at_full_speed(),
            Self::Kubernetes => with_packages("kubernetes.sh", pack)?
                .with_hipleak(hipleak)
                .share_at(&release::helm()?, "/usr/local/bin/helm")
                .with_programs(&conda::install("kubernetes", &KUBERNETES)?)
                .at_full_speed(),
            Self::Slurm => with_packages("slurm.sh", pack_deb)?
                .with_programs(&conda::install("apptainer", &["apptainer=1.4"])?)
                .at_full_speed(),
            Self::OldKernel => refusal("5.15"),
            Self::Lockdown => refusal("lockdown").in_lockdown("confidentiality"),
            Self::Probes => probes::job(hipleak, args.profile(), &args.filter)?,
        })
    }
}
