//! Compiles the C and C++ files under `programs/`.
//!
//! A file needs no entry anywhere: its folder picks the libraries, and a line `// cc: FLAGS` adds
//! flags. With `-shared` among them, the result is `NAME.so`.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::cache;
use super::command::output;
use super::debian::Root;

const FLAGS: &str = "-O2 -g -Wall -Wextra -Werror -fno-strict-aliasing -fPIC -pthread";

/// How the programs of one folder are built.
#[derive(Debug, Hash)]
pub struct Toolchain {
    /// The folder under `programs/`.
    pub folder: &'static str,
    /// The headers and the C library to build against. The host's may be too new for the runtime.
    pub sysroot: Root,
    /// Flags for every program.
    pub flags: Vec<OsString>,
    /// Linked to where they are used.
    pub libraries: Vec<PathBuf>,
    /// The dynamic loader that goes with those libraries, unless it is the host's.
    pub loader: Option<PathBuf>,
}

impl Toolchain {
    /// Builds every program in the folder.
    pub fn build_all(&self) -> Result<()> {
        let sources = files(self.folder, &["c", "cpp"])?;
        sources.iter().try_for_each(|s| self.compile(s).map(drop))
    }

    /// Builds `NAME.c` or `NAME.cpp`, unless it is unchanged.
    pub fn build(&self, name: &str) -> Result<PathBuf> {
        let mut sources = files(self.folder, &["c", "cpp"])?.into_iter();
        let source = sources
            .find(|source| source.file_stem() == Some(name.as_ref()))
            .with_context(|| format!("testbed/programs/{} has no {name}.c", self.folder))?;
        self.compile(&source)
    }

    fn compile(&self, source: &Path) -> Result<PathBuf> {
        let text = fs::read_to_string(source)?;
        let headers = [files(self.folder, &["h"])?, files("", &["h"])?].concat();
        let headers = headers.into_iter().map(fs::read);
        let headers = headers.collect::<Result<Vec<_>, _>>()?;
        let own_flags = text.lines().filter_map(|line| line.strip_prefix("// cc:"));
        let own_flags: Vec<_> = own_flags.flat_map(str::split_whitespace).collect();
        let stem = source.file_stem().unwrap_or_default().to_string_lossy();
        let shared = own_flags.contains(&"-shared");
        let file = format!("{stem}{}", if shared { ".so" } else { "" });

        let inputs = (self, FLAGS, &text, headers);
        let dir = cache::provide(&format!("programs/{stem}"), inputs, |dir| {
            let is_c = source.extension() == Some("c".as_ref());
            let mut cc = Command::new(if is_c { "cc" } else { "c++" });
            let system = self.sysroot.join("usr/lib/x86_64-linux-gnu");
            cc.args(FLAGS.split(' ')).args(&self.flags);
            cc.arg("--sysroot").arg(self.sysroot.path());
            cc.arg("-B").arg(&system).arg("-L").arg(&system);
            cc.arg(source)
                .args(own_flags)
                .arg("-o")
                .arg(dir.join(&file));
            cc.arg("-Wl,--as-needed,--allow-shlib-undefined");
            cc.args(&self.libraries);
            if let Some(loader) = &self.loader {
                cc.arg(format!("-Wl,--dynamic-linker={}", loader.display()));
            }
            output(&mut cc).map(drop)
        })?;
        Ok(dir.join(file))
    }
}

fn files(folder: &str, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let programs = cache::workspace().join("testbed/programs");
    let mut files = Vec::new();
    for entry in fs::read_dir(programs.join(folder))? {
        let path = entry?.path();
        let extension = path.extension().unwrap_or_default();
        if extensions.iter().any(|wanted| extension == *wanted) {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
