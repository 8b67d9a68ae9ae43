//! Debian's build of llama.cpp, as a real application for the null GPU.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::debian::{Dependencies, Root, Suite, search_path, unpack};
use super::release::Release;
use super::rocm::Rocm;
use super::{cache, gguf};

/// `llama-bench` with a model of zeros. It unpacks to 5.4 GB, so nothing asks for it by default.
#[derive(Debug)]
pub struct Llama {
    root: Root,
    model: PathBuf,
}

impl Llama {
    /// The release that Debian builds it against.
    pub const RELEASE: Release = Release::V6_4_3;

    /// Fails if it cannot run on `release`.
    pub fn check(release: Release) -> Result<()> {
        ensure!(
            release >= Self::RELEASE,
            "llama-bench needs ROCm {} or later",
            Self::RELEASE
        );
        Ok(())
    }

    /// Fetches it, unless it is in the cache.
    pub fn install() -> Result<Self> {
        let packages = ["llama.cpp-tools", "libggml0-backend-hip"];
        let root = unpack(Suite::Sid, &packages, Dependencies::All)?;
        let model = gguf::tiny_llama();
        let dir = cache::provide("model", &model, |dir| {
            Ok(fs::write(dir.join("tiny.gguf"), &model)?)
        })?;
        Ok(Self {
            root,
            model: dir.join("tiny.gguf"),
        })
    }

    /// A command that splits the model over both null GPUs of `rocm`, with more `preloads`.
    pub fn bench(&self, rocm: &Rocm, preloads: &[&str]) -> Result<Command> {
        Self::check(rocm.release())?;
        // AMD does not support HIP 7 under the name of HIP 6, but it serves this program.
        let wanted = rocm.dir().join("libamdhip64.so.6");
        if !wanted.exists() {
            symlink(rocm.hip(), wanted)?;
        }
        let own = self.root.join("usr/lib/x86_64-linux-gnu");
        let kernels = fs::read_dir(own.join("rocblas"))?.next();
        let kernels = kernels.context("rocBLAS has no kernels")??.path();
        let mut dirs = rocm.library_dirs();
        dirs.extend([own.clone(), own.join("llama")]);

        // A process is named after the file that starts it, which here is the release's loader.
        let loader = rocm.dir().join("llama-bench");
        if !loader.exists() {
            let real = rocm.installed.loader.as_ref();
            symlink(real.context("the release has no C library")?, &loader)?;
        }
        let mut bench = Command::new(loader);
        bench.arg(self.root.join("usr/bin/llama-bench"));
        bench.arg("-m").arg(&self.model).args(["-t", "1"]);
        // ggml looks for its backends in the working folder too.
        bench.current_dir(own.join("ggml/backends0"));
        bench.envs(rocm.environment(preloads));
        bench.env("LD_LIBRARY_PATH", search_path(dirs));
        bench.env("ROCBLAS_TENSILE_LIBPATH", kernels.join("library"));
        Ok(bench)
    }
}
