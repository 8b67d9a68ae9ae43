//! Lays out the installed files, as every format takes them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap_complete::Shell;

use super::{empty_dir, files_in, install, put, settings};
use crate::chore::{cargo, output, run, workspace};

pub const BINARY: &str = "usr/bin/hipleak";
pub const UNITS: &str = "usr/lib/systemd/system";
pub const SETTINGS: &str = "etc/hipleak/hipleak.env";
pub const DOCS: &str = "usr/share/doc/hipleak";
const SCRIPTS: &str = "usr/libexec/hipleak";
const DATA: &str = "usr/share/hipleak";

/// A file of the checkout, and its folder in the package.
const COPIES: [(&str, &str); 11] = [
    ("packaging/systemd/hipleak.service", UNITS),
    ("packaging/systemd/hipleak.conf", "usr/lib/sysusers.d"),
    ("packaging/recipes/hipleak-restart@.service", UNITS),
    ("packaging/recipes/hipleak-restart@.timer", UNITS),
    ("packaging/recipes/restart-unit", SCRIPTS),
    ("packaging/recipes/drain-node", SCRIPTS),
    ("dashboards/alerts.yml", DATA),
    ("dashboards/hipleak.json", DATA),
    ("CHANGELOG.md", DOCS),
    ("LICENSE-APACHE", DOCS),
    ("LICENSE-MIT", DOCS),
];

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "usr/share/bash-completion/completions/hipleak"),
    (
        Shell::Fish,
        "usr/share/fish/vendor_completions.d/hipleak.fish",
    ),
    (Shell::Zsh, "usr/share/zsh/site-functions/_hipleak"),
];

/// The folder that the tables in `hipleak-daemon/Cargo.toml` name.
pub fn root() -> PathBuf {
    workspace().join("target/staged")
}

pub fn lay_out(binary: &Path) -> Result<()> {
    let root = root();
    empty_dir(&root)?;
    install(binary, &root.join(BINARY))?;
    let listed = COPIES.map(|(file, folder)| (workspace().join(file), folder));
    let pages = files_in(&workspace().join("docs"))?.into_iter();
    for (file, folder) in pages.map(|page| (page, DOCS)).chain(listed) {
        let folder = root.join(folder);
        fs::create_dir_all(&folder)?;
        fs::copy(&file, folder.join(file.file_name().unwrap_or_default()))
            .with_context(|| format!("cannot copy {}", file.display()))?;
    }
    put(&root.join(DOCS).join("THIRD-PARTY"), third_party()?)?;
    put(
        &root.join(SETTINGS),
        settings::render(&hipleak_daemon::cli::command()),
    )?;
    write_manuals(&root.join("usr/share/man/man1"))?;
    for (shell, path) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(
            shell,
            &mut hipleak_daemon::cli::command(),
            "hipleak",
            &mut script,
        );
        put(&root.join(path), script)?;
    }
    Ok(())
}

fn write_manuals(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir)?;
    clap_mangen::generate_to(hipleak_daemon::cli::command(), dir)?;
    run(Command::new("gzip")
        .args(["--best", "--no-name"])
        .args(files_in(dir)?))
}

/// What is linked into the binary, with its licence.
fn third_party() -> Result<String> {
    let mut tree = cargo("tree");
    tree.args([
        "--locked",
        "--package=hipleak-daemon",
        "--edges=normal,no-proc-macro",
    ]);
    let tree = output(tree.args(["--prefix=none", "--no-dedupe", "--format={p}: {l}"]))?;
    let crates: BTreeSet<_> = tree
        .lines()
        .filter(|line| !line.starts_with("hipleak"))
        .collect();
    Ok(format!(
        "The hipleak binary holds these libraries, each under its own licence.\n\n\
         GNU C Library: LGPL-2.1-or-later\n\
         Rust standard library: MIT OR Apache-2.0\n{}\n",
        Vec::from_iter(crates).join("\n")
    ))
}
