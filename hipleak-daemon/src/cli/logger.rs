//! Writes the log to standard error: with priorities for the journal, else for people.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::{export, monitor, text};

/// How much to log.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Verbosity {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
}

static LOGGER: Logger = Logger {
    to_journal: AtomicBool::new(false),
    timed: AtomicBool::new(false),
};

struct Logger {
    to_journal: AtomicBool,
    timed: AtomicBool,
}

/// Logs warnings and errors, as a command does.
pub fn install() {
    LOGGER.to_journal.store(stderr_is_journal(), Relaxed);
    if log::set_logger(&LOGGER).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}

/// Logs as a daemon does, with the time of each line.
pub fn as_daemon(verbosity: Verbosity) {
    LOGGER.timed.store(true, Relaxed);
    log::set_max_level(match verbosity {
        Verbosity::Error => LevelFilter::Error,
        Verbosity::Warn => LevelFilter::Warn,
        Verbosity::Info => LevelFilter::Info,
        Verbosity::Debug => LevelFilter::Debug,
    });
}

/// Children inherit `JOURNAL_STREAM` even when their output goes elsewhere, so it names the stream.
fn stderr_is_journal() -> bool {
    let stream =
        rustix::fs::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

impl Log for Logger {
    /// Other crates' lines are not written for operators.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("hipleak")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (priority, word) = match record.level() {
            Level::Error => (3, "error"),
            Level::Warn => (4, "warning"),
            Level::Info => (6, "info"),
            Level::Debug | Level::Trace => (7, "debug"),
        };
        let message = text::printable(record.args().to_string());
        let line = if self.to_journal.load(Relaxed) {
            format!("<{priority}>{message}\n")
        } else if self.timed.load(Relaxed) {
            format!(
                "{} {word}: {message}\n",
                export::time(monitor::unix_seconds())
            )
        } else {
            format!("hipleak: {word}: {message}\n")
        };
        // There is nowhere else to say that this failed.
        let _ = io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}
