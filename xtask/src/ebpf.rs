//! `cargo xtask ebpf`: builds the probes on stable Rust, with no system LLVM.
//!
//! The object is committed, so that building hipleak needs none of this.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::chore::{self, cargo, output, workspace};

const OBJECT: &str = "hipleak-daemon/src/collect/bpf/hipleak.bpf.o";
/// The compiler that made [`OBJECT`]. Only the same one can be expected to reproduce it.
const BUILT_WITH: &str = "hipleak-daemon/src/collect/bpf/hipleak.bpf.rustc";
const LINKER: &str = "bpf-linker@0.13.0";
const TARGET: &str = "bpfel-unknown-none";

#[derive(clap::Args)]
pub struct Args {
    /// Change nothing; fail if the committed object is not what the source gives
    #[arg(long)]
    check: bool,
    /// Lint the probes instead of building them
    #[arg(long, conflicts_with = "check")]
    clippy: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if args.check {
        return check().map(drop);
    }
    let tools = Tools::install()?;
    if args.clippy {
        return chore::run(tools.cargo("clippy")?.args(["--", "-D", "warnings"]));
    }
    let size = fs::copy(tools.build()?, workspace().join(OBJECT))?;
    fs::write(workspace().join(BUILT_WITH), &tools.rustc.version)?;
    eprintln!("Wrote {OBJECT} ({size} bytes)");
    Ok(())
}

/// Rebuilds the object and compares it. With another compiler, returns the one to test instead.
pub fn check() -> Result<Option<PathBuf>> {
    let tools = Tools::install()?;
    let fresh = tools.build()?;
    let read = |file| fs::read(workspace().join(file)).context(file);
    if fs::read(&fresh)? == read(OBJECT)? {
        eprintln!("{OBJECT} is what its source gives");
        return Ok(None);
    }
    let built_with = String::from_utf8(read(BUILT_WITH)?)?;
    if built_with.trim() == tools.rustc.version.trim() {
        bail!("{OBJECT} is out of date; run `cargo xtask ebpf` and commit it");
    }
    eprintln!(
        "{OBJECT} was built by {}, so {} cannot confirm it. `cargo xtask test` tests {} instead",
        built_with.trim(),
        tools.rustc.version.trim(),
        fresh.display()
    );
    Ok(Some(fresh))
}

struct Rustc {
    version: String,
    release: String,
    host: String,
    llvm_major: String,
    sysroot: PathBuf,
}

impl Rustc {
    fn ask() -> Result<Self> {
        let ask = |question| output(Command::new("rustc").arg(question).current_dir(workspace()));
        let details = ask("-vV")?;
        let detail = |key: &str| {
            let value = details.lines().find_map(|line| line.strip_prefix(key));
            value.with_context(|| format!("`rustc -vV` has no line {key:?}"))
        };
        let llvm = detail("LLVM version: ")?;
        Ok(Self {
            version: ask("-V")?,
            release: detail("release: ")?.into(),
            host: detail("host: ")?.into(),
            llvm_major: llvm.split('.').next().unwrap_or(llvm).into(),
            sysroot: ask("--print=sysroot")?.trim().into(),
        })
    }
}

struct Tools {
    rustc: Rustc,
    /// Holds `bin/bpf-linker`.
    dir: PathBuf,
    /// The source of `core`, which no toolchain ships compiled for BPF.
    library: PathBuf,
}

impl Tools {
    fn install() -> Result<Self> {
        let rustc = Rustc::ask()?;
        let dir = std::env::var_os("HIPLEAK_EBPF_TOOLS").unwrap_or("target/ebpf".into());
        let dir = workspace().join(dir);
        fs::create_dir_all(&dir)?;

        let library = install_library_source(&rustc, &dir)?;
        Ok(Self {
            rustc,
            dir,
            library,
        })
    }

    fn cargo(&self, subcommand: &str) -> Result<Command> {
        let probes = workspace().join("hipleak-ebpf");
        // The registry's folder exists only after a fetch.
        chore::run(cargo("fetch").args(["-q", "--locked"]).current_dir(&probes))?;

        let mut flags = vec![
            "--cfg=bpf_target_arch=\"x86_64\"".to_owned(),
            "-Cdebuginfo=2".into(),
            "-Clink-arg=--btf".into(),
            "-Ctarget-cpu=v3".into(),
            format!("-Clinker={}", self.dir.join("bin/bpf-linker").display()),
        ];
        // BTF records source paths, which must not depend on the machine. The last match wins.
        let mut remap = |from: &Path, to: &str| {
            flags.push(format!("--remap-path-prefix={}={to}", from.display()));
        };
        remap(workspace(), "/hipleak");
        remap(&self.library, "/rust");
        for registry in fs::read_dir(cargo_home()?.join("registry/src"))? {
            remap(&registry?.path(), "/cargo");
        }

        let mut cargo = cargo(subcommand);
        cargo.args(["--release", "--locked", "--target", TARGET]);
        cargo.args(["-Zbuild-std=core", "--target-dir"]);
        cargo.arg(build_dir()).current_dir(probes);
        cargo.env("RUSTC_BOOTSTRAP", "1");
        cargo.env("RUSTC_WRAPPER", workspace().join("xtask/src/ebpf-rustc.sh"));
        cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library);
        Ok(cargo)
    }

    /// Builds the object and strips its DWARF. BTF stays.
    fn build(&self) -> Result<PathBuf> {
        install_linker(&self.rustc, &self.dir)?;
        chore::run(&mut self.cargo("build")?)?;
        let linked = build_dir().join(TARGET).join("release/hipleak-ebpf");
        let stripped = build_dir().join("hipleak.bpf.o");
        let lib = self.rustc.sysroot.join("lib");
        let bin = lib.join("rustlib").join(&self.rustc.host).join("bin");
        let mut objcopy = Command::new(bin.join("rust-objcopy"));
        objcopy.env("LD_LIBRARY_PATH", lib).arg("--strip-debug");
        output(objcopy.arg(linked).arg(&stripped))?;
        Ok(stripped)
    }
}

fn build_dir() -> PathBuf {
    workspace().join("target/ebpf/target")
}

fn cargo_home() -> Result<PathBuf> {
    let default = || Some(std::env::home_dir()?.join(".cargo"));
    let home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
    home.or_else(default).context("set CARGO_HOME")
}

/// Several checkouts may share the tools.
fn lock(dir: &Path) -> Result<fs::File> {
    let lock = fs::File::open(dir)?;
    lock.lock()?;
    Ok(lock)
}

/// Builds bpf-linker against the LLVM that rustc ships, again whenever that changes.
fn install_linker(rustc: &Rustc, dir: &Path) -> Result<()> {
    let _turn = lock(dir)?;
    let is_llvm = |name: &str| name.starts_with("libLLVM.so.");
    let llvm = fs::read_dir(rustc.sysroot.join("lib"))?
        .flatten()
        .find(|entry| is_llvm(&entry.file_name().to_string_lossy()))
        .context("this rustc has no LLVM library of its own; use one from rustup")?;
    let (linker, lib) = (dir.join("bin/bpf-linker"), dir.join("llvm/lib"));
    if linker.exists() && lib.join(llvm.file_name()).exists() {
        return Ok(());
    }
    for stale in [dir.join("bin"), dir.join("llvm")] {
        if stale.exists() {
            fs::remove_dir_all(stale)?;
        }
    }
    fs::create_dir_all(&lib)?;
    symlink(llvm.path(), lib.join(llvm.file_name()))?;
    symlink(llvm.path(), lib.join("libLLVM.so"))?;

    eprintln!("Building {LINKER}, once");
    let mut install = cargo("install");
    install.args([LINKER, "--quiet", "--force", "--locked", "--debug"]);
    install.args(["--no-default-features", "--features"]);
    install.arg(format!("llvm-{}", rustc.llvm_major));
    install.arg("--root").arg(dir);
    install.env("CARGO_PROFILE_DEV_DEBUG", "false");
    chore::run(install.env("LLVM_PREFIX", dir.join("llvm")))
}

/// rustup's `rust-src` component where it can be had, else conda-forge's package of it.
fn install_library_source(rustc: &Rustc, dir: &Path) -> Result<PathBuf> {
    let _turn = lock(dir)?;
    let library = |root: &Path| root.join("lib/rustlib/src/rust/library");
    let conda = dir.join("rust-src");
    let package = format!("rust-src-{}-", rustc.release);
    let conda_has_it = fs::read_dir(conda.join("conda-meta")).is_ok_and(|installed| {
        let mut names = installed.flatten().map(|entry| entry.file_name());
        names.any(|name| name.to_string_lossy().starts_with(&package))
    });
    if library(&rustc.sysroot).exists() {
        return Ok(library(&rustc.sysroot));
    }
    if conda_has_it {
        return Ok(library(&conda));
    }

    eprintln!("Fetching the source of Rust's core library");
    let mut rustup = Command::new("rustup");
    rustup.args(["component", "add", "rust-src"]);
    let Err(refusal) = output(rustup.current_dir(workspace())) else {
        return Ok(library(&rustc.sysroot));
    };
    let mut create = Command::new("micromamba");
    create.args(["create", "-y", "-q", "--no-deps", "-c", "conda-forge", "-p"]);
    create
        .arg(&conda)
        .arg(format!("rust-src={}", rustc.release));
    output(&mut create).with_context(|| {
        format!("neither rustup nor micromamba can fetch rust-src; install it yourself. {refusal}")
    })?;
    Ok(library(&conda))
}
