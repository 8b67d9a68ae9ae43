//! `cargo xtask setup`: fills the testbed's cache.

use anyhow::Result;
use hipleak_testbed::{Release, cache};

/// Which ROCm release to use.
#[derive(clap::Args)]
#[group(id = "release")]
pub struct Args {
    /// The ROCm release: 5.2.3, 5.7.1, 6.3.3, 6.4.3 or 7.2.4
    #[arg(long, value_name = "VERSION", env = Release::VARIABLE, default_value_t)]
    pub rocm: Release,
}

pub fn run(args: &Args) -> Result<()> {
    hipleak_testbed::set_up_everything(args.rocm)?;
    eprintln!("The testbed is ready in {}", cache::dir().display());
    Ok(())
}
