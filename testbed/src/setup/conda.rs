//! Installs conda-forge's packages into the cache.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::cache;
use super::command::output;

/// The prefix of an environment with `packages`, each as `NAME` or `NAME=VERSION`.
pub fn install(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let dir = cache::provide(&format!("conda-{name}"), packages, |dir| {
        eprintln!("Fetching {} from conda-forge", packages.join(", "));
        let mut create = Command::new("micromamba");
        create.args(["create", "-y", "-q", "--always-copy", "-c", "conda-forge"]);
        output(create.arg("-p").arg(dir.join("env")).args(packages)).map(drop)
    })?;
    // Programs hold their prefix as it is without links.
    Ok(dir.join("env").canonicalize()?)
}
