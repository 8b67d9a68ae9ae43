//! `cargo xtask release`: a static binary in a `.deb`, an `.rpm`, a tarball and an image, with the
//! Helm chart and checksums beside them.

mod chart;
mod formats;
mod image;
mod settings;
mod stage;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::chore::{self, Executable, cargo, executables_with, workspace};
pub use chart::helm;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How to build.
#[derive(clap::Args)]
pub struct Args {
    /// Pack an unoptimised binary, which builds sooner
    #[arg(long)]
    debug: bool,
    /// Pack this static binary, and build none
    #[arg(long, value_name = "FILE", conflicts_with = "debug")]
    hipleak: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let binary = match &args.hipleak {
        Some(given) => given.clone(),
        None => build_static(if args.debug { "dev" } else { "release" })?,
    };
    let dist = workspace().join("target/dist");
    pack(&binary, &dist)?;
    formats::lint_deb(&dist)?;
    eprintln!("Release {VERSION} is in {}", dist.display());
    Ok(())
}

/// Builds `hipleak` with no need for any library, and returns its path.
pub fn build_static(profile: &str) -> Result<PathBuf> {
    path_of("hipleak", &link_statically("--bin=hipleak", profile)?)
}

/// Builds one target of the daemon's package, static and stripped, for any distribution.
///
/// Only the last link differs from a usual build, so the crates of that are reused.
pub fn link_statically(target: &str, profile: &str) -> Result<Vec<Executable>> {
    let mut rustc = cargo("rustc");
    rustc.args(["--locked", "--package=hipleak-daemon", target]);
    rustc.args(["--profile", profile]);
    executables_with(
        &mut rustc,
        &["-Ctarget-feature=+crt-static", "-Cstrip=symbols"],
    )
}

pub fn path_of(name: &str, built: &[Executable]) -> Result<PathBuf> {
    let program = built.iter().find(|program| program.name == name);
    Ok(program
        .with_context(|| format!("cargo built no {name}"))?
        .path
        .clone())
}

/// Replaces the folder `dist` with the `.deb` of `binary`.
pub fn pack_deb(binary: &Path, dist: &Path) -> Result<()> {
    stage::lay_out(binary)?;
    empty_dir(dist)?;
    formats::deb(dist)
}

/// The same with every package.
pub fn pack(binary: &Path, dist: &Path) -> Result<()> {
    pack_deb(binary, dist)?;
    formats::rpm(dist)?;
    image::write(&stage::root(), dist)?;
    formats::tarball(&stage::root(), dist)?;
    chart::write(dist)?;
    let probe = source("packaging/recipes/liveness-probe.yaml")?;
    put(&dist.join("liveness-probe.yaml"), probe)?;
    write_checksums(dist)
}

fn write_checksums(dist: &Path) -> Result<()> {
    let names = files_in(dist)?
        .into_iter()
        .filter_map(|path| Some(path.file_name()?.to_owned()));
    let sums = chore::output(Command::new("sha256sum").args(names).current_dir(dist))?;
    put(&dist.join("SHA256SUMS"), sums)
}

/// A command that packs files of `dir`, owned by root, and waits for their names.
fn tar(archive: &Path, dir: &Path) -> Command {
    let mut tar = Command::new("tar");
    tar.args(["--create", "--auto-compress", "--sort=name"]);
    tar.args(["--owner=0", "--group=0", "--mode=u=rwX,go=rX"]);
    tar.arg("--file").arg(archive).current_dir(dir);
    tar
}

fn files_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))?;
    let mut paths = entries
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.is_file());
    paths.sort();
    Ok(paths)
}

fn empty_dir(dir: &Path) -> Result<()> {
    if dir.exists() {
        fs::remove_dir_all(dir)?;
    }
    Ok(fs::create_dir_all(dir)?)
}

/// A text file of the checkout.
pub fn source(path: impl AsRef<Path>) -> Result<String> {
    let path = workspace().join(path);
    fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
}

/// Writes a file, and the folders above it.
pub fn put(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let parent = path.parent().map_or(Ok(()), fs::create_dir_all);
    let written = parent.and_then(|()| fs::write(path, contents));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Copies a program, and makes the folders above it.
pub fn install(program: &Path, to: &Path) -> Result<()> {
    chore::run(Command::new("install").arg("-D").arg(program).arg(to))
}
