//! Packs the Helm chart, and renders the plain manifests from it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hipleak_testbed::conda;

use super::put;
use crate::chore::{output, workspace};

/// Its `files/` are links to `dashboards/`, which Helm follows.
pub const CHART: &str = "packaging/helm/hipleak";

/// Each file, and the arguments of `helm template` that render it.
pub const MANIFESTS: [(&str, &[&str]); 2] = [
    ("kubernetes-daemonset.yaml", &["--set=createNamespace=true"]),
    (
        "kubernetes-monitoring.yaml",
        &[
            "--set=podMonitor.enabled=true,prometheusRule.enabled=true",
            "--show-only=templates/monitors.yaml",
            "--show-only=templates/rules.yaml",
        ],
    ),
];

pub fn write(dist: &Path) -> Result<()> {
    let mut package = Command::new(helm()?);
    package.arg("package").arg(workspace().join(CHART));
    output(package.arg("--destination").arg(dist))?;
    for (name, arguments) in MANIFESTS {
        put(&dist.join(name), render(arguments)?)?;
    }
    Ok(())
}

pub fn render(arguments: &[&str]) -> Result<String> {
    let mut template = Command::new(helm()?);
    template.args(["template", "hipleak", CHART, "--namespace=hipleak"]);
    output(template.args(arguments).current_dir(workspace()))
}

/// conda-forge's Helm, unless `HIPLEAK_HELM` names another.
pub fn helm() -> Result<PathBuf> {
    if let Some(helm) = std::env::var_os("HIPLEAK_HELM") {
        return Ok(helm.into());
    }
    let prefix = conda::install("helm", &["kubernetes-helm=4.2"])
        .context("cannot fetch Helm; install micromamba, or set HIPLEAK_HELM to a helm's path")?;
    Ok(prefix.join("bin/helm"))
}
