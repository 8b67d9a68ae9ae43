//! Unpacks Debian packages into the cache. Nothing is installed, and no package script runs.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::cache;
use super::command::{find, output};

const KEYRING: &str = "usr/share/keyrings/debian-archive-keyring.gpg";

/// A Debian release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Suite {
    /// Debian 11.
    Bullseye,
    /// Debian 12.
    Bookworm,
    /// Debian 13.
    Trixie,
    /// Debian 13's backports, without what they depend on: a moving target.
    TrixieBackports,
    /// Unstable: a moving target.
    Sid,
    /// Experimental, on top of unstable: a moving target.
    Experimental,
}

impl Suite {
    fn name(self) -> &'static str {
        match self {
            Self::Bullseye => "bullseye",
            Self::Bookworm => "bookworm",
            Self::Trixie => "trixie",
            Self::TrixieBackports => "trixie-backports",
            Self::Sid => "sid",
            Self::Experimental => "experimental",
        }
    }
}

/// Whether to unpack what the packages depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dependencies {
    /// All of it, down to the C library.
    All,
    /// Only the named packages.
    None,
}

/// A tree of unpacked packages, laid out like `/`.
#[derive(Clone, Debug, Hash)]
pub struct Root(PathBuf);

impl Root {
    /// The host's own.
    pub(super) fn host() -> Self {
        Self("/".into())
    }

    /// The top of the tree.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// A path inside the tree, such as `usr/bin/promtool`.
    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path)
    }

    /// The folders of its shared libraries.
    pub fn library_dirs(&self) -> Vec<PathBuf> {
        let dirs = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];
        dirs.map(|dir| self.join(dir)).into()
    }

    /// Its dynamic loader, if it has a C library of its own.
    pub fn loader(&self) -> Option<PathBuf> {
        let dirs = self.library_dirs().into_iter();
        dirs.map(|dir| dir.join("ld-linux-x86-64.so.2"))
            .find(|loader| loader.exists())
    }

    /// A command for one of its programs, which runs on the tree's libraries if it has them.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let Some(loader) = self.loader() else {
            return Command::new(self.join(program));
        };
        let mut command = Command::new(loader);
        command
            .arg("--library-path")
            .arg(search_path(self.library_dirs()))
            .arg(self.join(program));
        command
    }
}

/// Joins paths with colons, as the dynamic loader takes them.
pub(crate) fn search_path(paths: impl IntoIterator<Item = PathBuf>) -> OsString {
    std::env::join_paths(paths).expect("the testbed's paths have no colon")
}

/// Downloads and unpacks `packages` for x86-64, the first time that this set is asked for.
pub fn unpack(suite: Suite, packages: &[&str], dependencies: Dependencies) -> Result<Root> {
    let first = packages.first().context("no package was named")?;
    let name = format!("{}-{first}", suite.name());
    let root = cache::provide(&name, (packages, dependencies), |root| {
        eprintln!("Unpacking {} from {}", packages.join(", "), suite.name());
        ensure!(
            find("apt-get").is_some() && find("dpkg-deb").is_some(),
            "the testbed unpacks Debian packages with apt-get and dpkg-deb, which this host \
             lacks; use Debian or Ubuntu, in a virtual machine if need be"
        );
        let state = tempfile::tempdir_in(root)?;
        download(state.path(), suite, packages, dependencies)?;
        extract(&state.path().join("archives"), root)?;
        keep_links_inside(root, root)
    })?;
    Ok(Root(root))
}

/// Uses a private apt state in which nothing is installed, so that every dependency is fetched.
fn download(
    state: &Path,
    suite: Suite,
    packages: &[&str],
    dependencies: Dependencies,
) -> Result<()> {
    for dir in ["lists/partial", "archives/partial", "empty"] {
        fs::create_dir_all(state.join(dir))?;
    }
    let (mirror, keyring) = (mirror()?, keyring(state)?);
    let source = |suite: Suite| {
        let (keyring, suite) = (keyring.display(), suite.name());
        format!(
            "deb [arch=amd64 target=Packages signed-by={keyring}] {mirror} {suite} main non-free\n"
        )
    };
    let base = (suite == Suite::Experimental).then(|| source(Suite::Sid));
    let sources = base.unwrap_or_default() + &source(suite);
    fs::write(state.join("sources.list"), sources)?;
    fs::write(state.join("status"), "")?;
    fs::write(state.join("apt.conf"), settings(state))?;

    let apt = || {
        let mut apt = Command::new("apt-get");
        apt.args(["-qq", "-y", "-c"]).arg(state.join("apt.conf"));
        apt.current_dir(state.join("archives"));
        apt
    };
    output(apt().args(["update", "--error-on=any"]))?;
    let verb: &[_] = match dependencies {
        Dependencies::All => &["install", "--download-only", "--no-install-recommends"],
        Dependencies::None => &["download"],
    };
    output(apt().args(verb).args(["-t", suite.name()]).args(packages))?;
    Ok(())
}

/// The host's other settings, such as its proxy, still apply.
fn settings(state: &Path) -> String {
    let state = state.display();
    format!(
        r#"
        #clear APT::Update::Pre-Invoke;
        #clear APT::Update::Post-Invoke;
        #clear APT::Update::Post-Invoke-Success;
        APT::Architecture "amd64";
        APT::Sandbox::User "root";
        Acquire::Retries "3";
        Dir::Cache "{state}";
        Dir::State "{state}";
        Dir::State::status "{state}/status";
        Dir::Etc::sourcelist "{state}/sources.list";
        Dir::Etc::sourceparts "{state}/empty";
        Dir::Etc::preferences "{state}/status";
        Dir::Etc::preferencesparts "{state}/empty";
        "#
    )
}

/// The mirror that was asked for, else the host's own, else the default that Ubuntu knows of.
pub fn mirror() -> Result<String> {
    if let Ok(mirror) = std::env::var("HIPLEAK_DEBIAN_MIRROR") {
        return Ok(mirror);
    }
    let in_use = output(Command::new("apt-get").args([
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI)",
    ]))?;
    let known = fs::read_to_string("/usr/share/python-apt/templates/Debian.info");
    let known = known.unwrap_or_default();
    let known = known.lines().filter_map(|l| l.strip_prefix("BaseURI: "));
    let mut candidates = in_use.lines().chain(known);
    let mirror = candidates.find(|uri| uri.trim_end_matches('/').ends_with("/debian"));
    mirror.map(str::to_owned).context(
        "this host knows no Debian mirror; set HIPLEAK_DEBIAN_MIRROR to the address of one",
    )
}

/// Debian's keys. Ubuntu does not install them, but offers them in a package that it signs.
fn keyring(state: &Path) -> Result<PathBuf> {
    let installed = Path::new("/").join(KEYRING);
    if installed.exists() {
        return Ok(installed);
    }
    let mut apt = Command::new("apt-get");
    apt.args(["download", "debian-archive-keyring"]);
    output(apt.current_dir(state))
        .context("cannot get Debian's keys; install the package debian-archive-keyring")?;
    extract(state, state)?;
    Ok(state.join(KEYRING))
}

fn extract(archives: &Path, root: &Path) -> Result<()> {
    for entry in fs::read_dir(archives)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "deb") {
            output(Command::new("dpkg-deb").arg("-x").arg(path).arg(root))?;
        }
    }
    Ok(())
}

/// Makes absolute links relative where their target was unpacked too, or they would lead to the
/// host's files.
fn keep_links_inside(root: &Path, dir: &Path) -> Result<()> {
    let up: PathBuf = dir.strip_prefix(root)?.iter().map(|_| "..").collect();
    for entry in fs::read_dir(dir)?.collect::<Result<Vec<_>, _>>()? {
        let path = entry.path();
        if entry.file_type()?.is_dir() {
            keep_links_inside(root, &path)?;
        } else if let Ok(target) = fs::read_link(&path)
            && let Ok(inside) = target.strip_prefix("/")
            && root.join(inside).symlink_metadata().is_ok()
        {
            fs::remove_file(&path)?;
            std::os::unix::fs::symlink(up.join(inside), &path)?;
        }
    }
    Ok(())
}
