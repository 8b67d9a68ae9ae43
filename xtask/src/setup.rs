//! `cargo xtask setup`: fills the testbed's cache.

use anyhow::{Context, Result};
use hipleak_testbed::{Release, cache};

use crate::chore::{self, as_root, find};

/// Which ROCm release to use.
#[derive(clap::Args)]
#[group(id = "release")]
pub struct Args {
    /// The ROCm release: 5.2.3, 5.7.1, 6.3.3, 6.4.3 or 7.2.4
    #[arg(long, value_name = "VERSION", env = Release::VARIABLE, default_value_t)]
    pub rocm: Release,
}

/// The programs that cannot run from an unpacked package, each with the package that has it.
const PROGRAMS: [(&str, &str); 5] = [
    ("c++", "g++"),
    ("curl", "curl"),
    ("node", "nodejs"),
    ("npm", "npm"),
    ("openssl", "openssl"),
];

pub fn run(args: &Args) -> Result<()> {
    install_missing_programs()?;
    hipleak_testbed::set_up_everything(args.rocm)?;
    crate::release::helm()?;
    eprintln!("The testbed is ready in {}", cache::dir().display());
    Ok(())
}

fn install_missing_programs() -> Result<()> {
    let missing = PROGRAMS
        .iter()
        .filter(|(program, _)| find(program).is_none());
    let packages: Vec<_> = missing.map(|&(_, package)| package).collect();
    if packages.is_empty() {
        return Ok(());
    }
    let names = packages.join(", ");
    eprintln!("Installing {names}, as root");
    let apt = |arguments: &[&str]| {
        let mut apt = as_root("apt-get", &[("DEBIAN_FRONTEND", "noninteractive")])?;
        chore::run(
            apt.args(["-qq", "-y", "-o", "DPkg::Lock::Timeout=300"])
                .args(arguments),
        )
    };
    apt(&["update"])
        .and_then(|()| apt(&[&["install", "--no-install-recommends"], &packages[..]].concat()))
        .with_context(|| format!("cannot install {names}; install them yourself"))
}
