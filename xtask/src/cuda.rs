//! `cargo xtask cuda`: checks hipleak on an NVIDIA GPU.

use anyhow::{Context, Result};

use crate::chore::{self, as_root, build_hipleak, find, workspace};

#[derive(clap::Args)]
pub struct Args {
    /// A Python that has PyTorch with CUDA
    #[arg(long, default_value = "python3")]
    python: String,
}

pub fn run(args: &Args) -> Result<()> {
    // Found here, because sudo would not look in a virtual environment.
    let python =
        find(&args.python).with_context(|| format!("{} is missing; set --python", args.python))?;
    let hipleak = build_hipleak(&["--release"])?;
    let check = workspace().join("testbed/cuda/check.py");
    chore::run(as_root(python, &[])?.arg("-B").arg(check).arg(hipleak))
}
