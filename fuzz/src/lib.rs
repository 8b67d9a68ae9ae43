//! What the fuzz targets share.

use std::path::PathBuf;
use std::{env, fs};

/// Writes a file into the folder that `run.sh` gives a target, and returns its path.
pub fn scratch_file(name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = scratch().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, content).unwrap();
    path
}

/// That folder.
pub fn scratch() -> PathBuf {
    let folder = env::var_os("HIPLEAK_FUZZ_SCRATCH");
    folder.expect("start the fuzzers with fuzz/run.sh").into()
}

/// Text from outside must not be able to steer a terminal or forge a line of the log.
pub fn assert_one_line(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?}");
}
