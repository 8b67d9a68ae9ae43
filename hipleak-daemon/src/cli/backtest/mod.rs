//! `hipleak backtest`: replays recorded metrics through the verdict.

mod encoding;
mod replay;
mod reply;
mod table;

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use serde::Serialize;

use self::replay::{Judged, Skipped};
use crate::analysis::verdict::{Sensitivity, Unit};
use crate::text::printable;

/// The options of `hipleak backtest`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A reply of Prometheus's range query API, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Print JSON instead of a table
    #[arg(long, env = "HIPLEAK_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
    /// How much evidence a leak needs
    #[arg(
        long,
        env = "HIPLEAK_SENSITIVITY",
        value_enum,
        default_value_t,
        ignore_case = true
    )]
    sensitivity: Sensitivity,
    /// Judge series with another metric name, or none, in this unit
    #[arg(long, env = "HIPLEAK_UNIT", value_enum, ignore_case = true)]
    unit: Option<Unit>,
}

/// What became of every series, in the order of the reply.
#[derive(Debug, Default, Serialize)]
struct Outcome {
    series: Vec<Judged>,
    skipped: Vec<Skipped>,
    /// What the server said about its own reply, such as that it is partial.
    warnings: Vec<String>,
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
    let text = if args.json {
        serde_json::to_string_pretty(&outcome)? + "\n"
    } else {
        table::render(&outcome)
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the result")
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn backtest(input: impl Read, args: &Args) -> anyhow::Result<Outcome> {
    let mut outcome = Outcome::default();
    outcome.warnings = reply::read(input, &mut |series| match replay::replay(
        series,
        args.unit,
        args.sensitivity,
    ) {
        Ok(judged) => outcome.series.push(judged),
        Err(skipped) => outcome.skipped.push(skipped),
    })?;
    match (&outcome.series[..], &outcome.skipped[..]) {
        ([], []) => bail!(
            "the query matched no series; check its time range, and that Prometheus scrapes hipleak"
        ),
        ([], [first, ..]) => bail!(
            "none of its {} series can be judged (the first: {}); query \
             hipleak_outstanding_objects or hipleak_outstanding_bytes, or give --unit",
            outcome.skipped.len(),
            first.reason
        ),
        _ => Ok(outcome),
    }
}

#[cfg(test)]
mod tests;
