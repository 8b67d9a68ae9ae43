//! `hipleak status`.

use std::env;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, anyhow};

use crate::output;
use crate::server::socket;
use crate::store;

/// Shows the traced processes, worst first
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print everything that the daemon knows, as JSON
    #[arg(long, env = "HIPLEAK_JSON", value_parser = clap::builder::FalseyValueParser::new())]
    json: bool,

    /// The daemon's state folder, which holds its socket
    #[arg(long, env = "HIPLEAK_STATE_DIR", value_name = "DIR", default_value = store::DEFAULT_DIR)]
    state_dir: PathBuf,
}

/// Asks the daemon for its snapshot, and prints it.
pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let snapshot = socket::fetch(&args.state_dir, None).map_err(|error| {
        match list(&store::stored_pids(&args.state_dir)) {
            Some(pids) => anyhow!("{error}. `hipleak report PID` still works for {pids}"),
            None => error.into(),
        }
    })?;
    if args.json {
        print(serde_json::to_string_pretty(&snapshot)? + "\n")
    } else {
        print(output::status::render(&snapshot, wants_colour()))
    }
}

fn wants_colour() -> bool {
    io::stdout().is_terminal()
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Writes a command's result. A reader that has seen enough, such as `head`, is no failure.
pub(super) fn print(output: impl AsRef<[u8]>) -> anyhow::Result<ExitCode> {
    let mut stdout = io::stdout().lock();
    match stdout
        .write_all(output.as_ref())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        outcome => outcome.context("cannot write to standard output")?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Some pids for a message, or nothing where there are none.
pub(super) fn list(pids: &[u32]) -> Option<String> {
    const MOST: usize = 12;
    let mut shown: Vec<_> = pids.iter().take(MOST).map(u32::to_string).collect();
    if pids.len() > MOST {
        shown.push(format!("and {} more", pids.len() - MOST));
    }
    (!shown.is_empty()).then(|| shown.join(", "))
}
