//! `hipleak run`: judges one command, with no daemon.

mod child;
mod result;

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use self::child::Child;
use super::signals::Signals;
use super::{descriptors, tracing};
use crate::agent::Agent;
use crate::analysis::gate::{Gate, Outcome};
use crate::output::report::{self, Format};
use crate::recording;

const INTERVAL: Duration = Duration::from_millis(100);

/// Runs a command, and says whether it or its children leak
///
/// Exits with the first that applies: 3 for a leak, 5 if the command failed, 4 if the run was
/// inconclusive, 0 if it was clean.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Write the report of the worst process to this file
    #[arg(long, env = "HIPLEAK_REPORT", value_name = "FILE")]
    report: Option<PathBuf>,

    /// The form of that report [default: by the file's extension, else markdown]
    #[arg(long, env = "HIPLEAK_FORMAT", value_enum, ignore_case = true)]
    format: Option<Format>,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,

    #[command(flatten)]
    tracing: tracing::Args,

    #[command(flatten)]
    recording: recording::Args,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let signals = Signals::catch(child::SIGNALS).context("cannot catch signals")?;
    let limit = descriptors::raise_limit();
    let mut options = args.tracing.options();
    options.discovery.ancestor = Some(std::process::id());
    if let Some(path) = env::var_os("LD_LIBRARY_PATH").filter(|_| options.discovery.discover) {
        options.discovery.folders = env::split_paths(&path).collect();
    }
    let mut agent = Agent::start(options, &args.tracing.host())?;
    agent.tracker.gate = Some(Gate::default());
    agent.recorder = args.recording.recorder(&agent.tracker)?;
    // Now, so that a wrong path does not cost a whole run.
    let cannot_write = |path: &Path| {
        format!(
            "cannot write the report to {}; check --report",
            path.display()
        )
    };
    let file = args
        .report
        .as_deref()
        .map(|path| File::create(path).with_context(|| cannot_write(path)))
        .transpose()?;

    let mut child = match Child::start(&args.command, &signals, limit) {
        Ok(child) => child,
        Err(error) => {
            log::error!("{error:#}");
            return Ok(Outcome::Failed.into());
        }
    };
    let status = loop {
        agent.follow(Instant::now() + INTERVAL, signals.as_fd());
        let status = child.attend(&signals);
        // Also after the end, since a GPU fault is often a process's last act.
        agent.sample()?;
        if let Some(status) = status {
            break status;
        }
    };

    let failure = (!status.success()).then(|| format!("the command failed ({status})"));
    let result = agent.tracker.gate.take().unwrap_or_default().judge(failure);
    let _ = io::stderr().write_all(result.words().as_bytes());
    if let Some((mut file, path)) = file.zip(args.report.as_deref()) {
        let format = args.format.unwrap_or_else(|| format_of(path));
        let text = report::render(&result.worst(child.pid(), &args.command), format);
        file.write_all(text.as_bytes())
            .with_context(|| cannot_write(path))?;
    }
    Ok(result.outcome.into())
}

fn format_of(path: &Path) -> Format {
    let extension = path.extension().unwrap_or_default().to_string_lossy();
    clap::ValueEnum::from_str(&extension, true).unwrap_or_default()
}
