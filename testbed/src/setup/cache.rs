//! The folder where everything fetched or built is kept.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

/// The root of the checkout that this crate was built from.
pub fn workspace() -> &'static Path {
    let testbed = Path::new(env!("CARGO_MANIFEST_DIR"));
    testbed.parent().expect("the testbed is in a workspace")
}

/// `$HIPLEAK_TESTBED`, else `target/testbed`. A relative path starts at the workspace.
pub fn dir() -> PathBuf {
    workspace().join(std::env::var_os("HIPLEAK_TESTBED").unwrap_or("target/testbed".into()))
}

/// The folder `name` in the cache, which `fill` fills the first time that `inputs` are seen.
///
/// Callers in other threads and processes wait for each other. An interrupted `fill` starts
/// afresh. A finished entry is found without writing, so the cache may then be read-only.
pub fn provide(
    name: &str,
    inputs: impl Hash,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    let entry = dir().join(format!("{name}-{:010x}", hasher.finish() >> 24));
    fill_once(&entry, fill).with_context(|| format!("cannot set up {}", entry.display()))?;
    Ok(entry)
}

fn fill_once(entry: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let done = entry.join(".done");
    if done.exists() {
        return Ok(());
    }
    fs::create_dir_all(entry)?;
    let lock = File::open(entry)?;
    lock.lock()?;
    if done.exists() {
        return Ok(());
    }
    for leftover in fs::read_dir(entry)? {
        let leftover = leftover?;
        if leftover.file_type()?.is_dir() {
            fs::remove_dir_all(leftover.path())?;
        } else {
            fs::remove_file(leftover.path())?;
        }
    }
    fill(entry)?;
    Ok(fs::write(done, "")?)
}

/// A temporary folder that every user can read. Its path is short enough for a Unix socket.
pub fn scratch() -> Result<TempDir> {
    tempfile::Builder::new()
        .prefix("hipleak-")
        .permissions(fs::Permissions::from_mode(0o755))
        .tempdir()
        .context("cannot make a temporary folder")
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[test]
    fn an_entry_is_filled_once_and_afresh_after_a_failure() {
        let cache = scratch().unwrap();
        let entry = cache.path().join("entry");
        let failed = fill_once(&entry, |dir| {
            fs::write(dir.join("half"), "")?;
            anyhow::bail!("interrupted")
        });
        assert!(failed.is_err());

        let fills = AtomicU32::new(0);
        let fill = |_: &Path| {
            fills.fetch_add(1, Ordering::Relaxed);
            Ok(())
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| fill_once(&entry, fill).unwrap());
            }
        });
        assert_eq!(fills.into_inner(), 1);
        assert!(!entry.join("half").exists());
    }
}
