//! `hipleak backtest`: replays a recording, or Prometheus's series, through the tracker.

mod alerts;
mod outcome;
mod prometheus;
mod recorded;
mod reply;
mod spool;
mod table;

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Cursor, ErrorKind, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};

use self::outcome::Outcome;
use super::encoding;
use crate::model::{Sensitivity, Unit};
use crate::recording;
use crate::text::printable;

/// The options of `hipleak backtest`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A file of --record, a reply of Prometheus's range query API, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Print JSON instead of a table
    #[arg(long, env = "HIPLEAK_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
    /// How much evidence a leak needs [default: as recorded, else normal]
    #[arg(long, env = "HIPLEAK_SENSITIVITY", value_enum, ignore_case = true)]
    sensitivity: Option<Sensitivity>,
    /// Judge series with another metric name, or none, in this unit
    #[arg(long, env = "HIPLEAK_UNIT", value_enum, ignore_case = true)]
    unit: Option<Unit>,
}

/// Judges every series and prints the outcome. Finding leaks is not a failure.
pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let outcome = if args.file.as_os_str() == "-" {
        if io::stdin().is_terminal() {
            bail!("no input: name a file, or pipe in a reply of /api/v1/query_range");
        }
        backtest(io::stdin().lock(), args).context("cannot backtest standard input")?
    } else {
        let name = printable(args.file.as_os_str().as_encoded_bytes());
        let file = File::open(&args.file).with_context(|| format!("cannot open {name}"))?;
        backtest(file, args).with_context(|| format!("cannot backtest {name}"))?
    };
    let mut out = BufWriter::new(io::stdout().lock());
    let written = if args.json {
        (serde_json::to_writer_pretty(&mut out, &outcome).map_err(io::Error::from))
            .and_then(|()| writeln!(out))
    } else {
        table::write(&mut out, &outcome)
    };
    match written.and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the result")
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn backtest(input: impl Read, args: &Args) -> anyhow::Result<Outcome> {
    let (mut input, mut head) = (encoding::to_utf8(input)?, Vec::new());
    input.by_ref().take(256).read_to_end(&mut head)?;
    let is_recording = recording::is_recording(&head);
    let input = Cursor::new(head).chain(input);
    if is_recording {
        recorded::replay(BufReader::new(input), args.sensitivity)
    } else {
        prometheus::replay(input, args.unit, args.sensitivity.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests;
