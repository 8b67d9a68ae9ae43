//! What the chores share: building with cargo, and becoming root for one command.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
pub use hipleak_testbed::cache::workspace;
pub use hipleak_testbed::command::{find, output, run};
use serde_json::Value;

/// `cargo SUBCOMMAND`, in the workspace.
pub fn cargo(subcommand: &str) -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.arg(subcommand).current_dir(workspace());
    // `cargo run` describes xtask in these. Build scripts that watch them would run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// A program that cargo has built.
pub struct Executable {
    /// Its target: `hipleak`, or a test's name such as `probes`.
    pub name: String,
    pub path: PathBuf,
    /// The folder of its package, where cargo would run it as a test.
    pub package_dir: PathBuf,
    pub is_test: bool,
}

/// Runs a `cargo build` or `cargo test --no-run`, and lists the programs that it made.
pub fn executables(cargo: &mut Command) -> Result<Vec<Executable>> {
    executables_with(cargo, &[])
}

/// The same for a `cargo rustc`, with flags for its last step.
pub fn executables_with(cargo: &mut Command, rustc_flags: &[&str]) -> Result<Vec<Executable>> {
    cargo.arg("--message-format=json-render-diagnostics");
    if !rustc_flags.is_empty() {
        cargo.arg("--").args(rustc_flags);
    }
    let messages = output(cargo.stderr(Stdio::inherit()))?;
    let parse = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        let manifest = PathBuf::from(message["manifest_path"].as_str()?);
        Some(Executable {
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str()?.into(),
            package_dir: manifest.parent()?.to_owned(),
            is_test: message["profile"]["test"].as_bool()?,
        })
    };
    Ok(messages.lines().filter_map(parse).collect())
}

/// Builds `hipleak` with more arguments for cargo, such as `--release`, and returns its path.
pub fn build_hipleak(args: &[&str]) -> Result<PathBuf> {
    let mut build = cargo("build");
    build.args([
        "--locked",
        "--package",
        "hipleak-daemon",
        "--bin",
        "hipleak",
    ]);
    let hipleak = executables(build.args(args))?.pop();
    Ok(hipleak.context("cargo built no hipleak")?.path)
}

pub fn is_root() -> bool {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::geteuid() == 0 }
}

/// A command that runs `program` as root: through sudo, unless this is root already.
///
/// sudo clears the environment, so `variables` and every `HIPLEAK_*` one go as arguments.
pub fn as_root(program: impl AsRef<OsStr>, variables: &[(&str, &str)]) -> Result<Command> {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    if !is_root() {
        ensure!(
            find("sudo").is_some(),
            "this needs root, and sudo is missing"
        );
        command.args(["--", "env"]);
    }
    let inherited = std::env::vars_os().filter(|(name, _)| {
        name.to_string_lossy().starts_with("HIPLEAK_") || name == "CI" || name == "RUST_BACKTRACE"
    });
    let given = variables.iter().map(|&(k, v)| (k.into(), v.into()));
    for (name, value) in inherited.chain(given) {
        command.arg(OsString::from_iter([&*name, "=".as_ref(), &value]));
    }
    command.arg(program);
    Ok(command)
}

/// Asks `hipleak doctor` whether root can trace here. This is where sudo asks for its password.
pub fn can_trace(hipleak: &Path) -> Result<()> {
    let doctor = as_root(hipleak, &[])?.arg("doctor").output()?;
    let said = [doctor.stdout, doctor.stderr].concat();
    let said = String::from_utf8_lossy(&said);
    ensure!(doctor.status.success(), "`hipleak doctor` says:\n{said}");
    Ok(())
}

/// Starts this chore again as root, and tells it of the hipleak that was `built` for it.
pub fn again_as_root(variables: &[(&str, &str)], built: Option<&Path>) -> Result<()> {
    eprintln!("Everything is built. Loading probes needs root");
    let mut again = as_root(std::env::current_exe()?, variables)?;
    again.args(std::env::args_os().skip(1));
    if let Some(hipleak) = built {
        again.arg("--hipleak").arg(hipleak);
    }
    run(&mut again)
}
