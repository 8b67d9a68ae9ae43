//! Packs the staged files as a `.deb`, an `.rpm` and a tarball.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::stage::{SETTINGS, UNITS};
use super::{VERSION, files_in, put, tar};
use crate::chore::{cargo, find, run, workspace};

pub fn deb(dist: &Path) -> Result<()> {
    let mut deb = tool("cargo-deb", "3.8.0")?;
    deb.args([
        "--package=hipleak-daemon",
        "--no-build",
        "--no-strip",
        "--compress-type=gz",
        // Its own gzip takes minutes.
        "--compress-system",
    ]);
    // It would warn that it does not build the staged files.
    deb.arg("--quiet");
    run(deb.arg("--output").arg(dist.join("")))
}

pub fn rpm(dist: &Path) -> Result<()> {
    let mut rpm = tool("cargo-generate-rpm", "0.21.1")?;
    rpm.current_dir(workspace().join("hipleak-daemon"));
    run(rpm.args(["--payload-compress=gzip", "--output"]).arg(dist))
}

/// Rearranges `staged` for `/usr/local`, so it comes last.
pub fn tarball(staged: &Path, dist: &Path) -> Result<()> {
    for unit in files_in(&staged.join(UNITS))? {
        put(
            &unit,
            fs::read_to_string(&unit)?.replace("=/usr/", "=/usr/local/"),
        )?;
    }
    // As an example only, so that unpacking a newer version keeps the host's settings.
    fs::rename(
        staged.join(SETTINGS),
        staged.join("usr/share/hipleak/hipleak.env"),
    )?;
    let top = format!("hipleak-{VERSION}");
    fs::rename(staged.join("usr"), staged.join(&top))?;
    let archive = dist.join(format!("{top}-x86_64-linux.tar.gz"));
    run(tar(&archive, staged).arg(top))
}

/// Fails if lintian finds an error in the `.deb`.
pub fn lint_deb(dist: &Path) -> Result<()> {
    let Some(lintian) = find("lintian") else {
        eprintln!("The .deb was not checked: lintian is not installed");
        return Ok(());
    };
    let deb = files_in(dist)?
        .into_iter()
        .find(|path| path.extension() == Some("deb".as_ref()));
    run(Command::new(lintian)
        .arg("--fail-on=error")
        .arg(deb.context("no .deb was made")?))
}

/// A command for a packaging tool, which is built under `target/` on first use.
fn tool(name: &str, version: &str) -> Result<Command> {
    let root = workspace().join(format!("target/tools/{name}-{version}"));
    let program = root.join("bin").join(name);
    if !program.exists() {
        let mut install = cargo("install");
        install.args(["--locked", "--debug", name, "--version", version]);
        run(install.arg("--root").arg(root))?;
    }
    let mut command = Command::new(program);
    command.current_dir(workspace());
    Ok(command)
}
