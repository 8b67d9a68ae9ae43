//! The programs in `programs/hazards`, which do what a probe could make fatal. They need no ROCm.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::cache;
use super::command::output;
use super::compile::Toolchain;
use super::debian::{Dependencies, Root, Suite, unpack};

/// The path of `programs/hazards/NAME.c` or `NAME.cpp`, built. Panics if it does not build.
pub fn program(name: &str) -> PathBuf {
    let program = toolchain().build(name);
    program.unwrap_or_else(|error| panic!("{error:#}"))
}

/// The path of `programs/hazards/cgo.go`, built with Debian 12's Go.
pub fn go_program() -> Result<PathBuf> {
    let source = cache::workspace().join("testbed/programs/hazards/cgo.go");
    let dir = cache::provide("programs/cgo", fs::read(&source)?, |dir| {
        let packages = ["golang-1.19-go", "golang-1.19-src"];
        let go = unpack(Suite::Bookworm, &packages, Dependencies::None)?.join("usr/lib/go-1.19");
        let mut build = Command::new(go.join("bin/go"));
        build.env("GOROOT", &go).env("GOCACHE", dir.join("cache"));
        build
            .env("GOPATH", dir.join("path"))
            .env("CGO_ENABLED", "1");
        output(
            build
                .args(["build", "-o"])
                .arg(dir.join("cgo"))
                .arg(&source),
        )
        .map(drop)
    })?;
    Ok(dir.join("cgo"))
}

pub(super) fn build_all() -> Result<()> {
    toolchain().build_all()?;
    go_program().map(drop)
}

fn toolchain() -> Toolchain {
    Toolchain {
        folder: "hazards",
        sysroot: Root::host(),
        flags: Vec::new(),
        libraries: Vec::new(),
        loader: None,
    }
}
