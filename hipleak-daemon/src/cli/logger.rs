//! Writes the log to standard error: with priorities for the journal, else for people.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use log::{Level, LevelFilter, Log, Metadata, Record};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::agent;
use crate::output;
use crate::text;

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
    outlet: Mutex::new(Outlet { dropped: 0 }),
};

struct Logger {
    to_journal: AtomicBool,
    timed: AtomicBool,
    outlet: Mutex<Outlet>,
}

/// Drops a daemon's lines while nobody reads them, so that a stuck log never stops the counting.
struct Outlet {
    /// Lines since the last one that was written.
    dropped: u64,
}

impl Outlet {
    /// `notice` words the line that tells of a gap.
    fn write(&mut self, out: &mut (impl Write + AsFd), line: &str, notice: impl Fn(u64) -> String) {
        // A reader that is only slow gets a second, and one that is known to be stuck gets none.
        let (tv_sec, text) = match self.dropped {
            0 => (1, line.to_owned()),
            dropped => (0, notice(dropped) + line),
        };
        let patience = Timespec { tv_sec, tv_nsec: 0 };
        // A pipe that polls as writable takes this much at once.
        let written = text.as_bytes().chunks(libc::PIPE_BUF).all(|piece| {
            poll(&mut [PollFd::new(out, PollFlags::OUT)], Some(&patience)) != Ok(0)
                && out.write_all(piece).is_ok()
        });
        self.dropped = if written { 0 } else { self.dropped + 1 };
    }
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
        let line = self.line(record.level(), &record.args().to_string());
        if self.timed.load(Relaxed) {
            let notice = |count| {
                let message = format!("the log was not being read; lines dropped: {count}");
                self.line(Level::Warn, &message)
            };
            let mut outlet = self.outlet.lock().unwrap_or_else(PoisonError::into_inner);
            outlet.write(&mut io::stderr(), &line, notice);
        } else {
            // There is nowhere else to say that this failed.
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}

impl Logger {
    fn line(&self, level: Level, message: &str) -> String {
        let (priority, word) = match level {
            Level::Error => (3, "error"),
            Level::Warn => (4, "warning"),
            Level::Info => (6, "info"),
            Level::Debug | Level::Trace => (7, "debug"),
        };
        let message = text::printable(message);
        if self.to_journal.load(Relaxed) {
            format!("<{priority}>{message}\n")
        } else if self.timed.load(Relaxed) {
            let time = output::time(agent::unix_seconds());
            format!("{time} {word}: {message}\n")
        } else {
            format!("hipleak: {word}: {message}\n")
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_full_pipe_drops_lines_and_the_next_one_says_how_many() {
        let (mut reader, mut writer) = io::pipe().unwrap();
        let (mut outlet, mut lines) = (Outlet { dropped: 0 }, 0);
        let notice = |count| format!("{count} dropped\n");
        while outlet.dropped < 3 {
            outlet.write(&mut writer, "line\n", notice);
            lines += 1;
        }
        let mut written = vec![0; (lines - 3) * "line\n".len()];
        reader.read_exact(&mut written).unwrap();

        outlet.write(&mut writer, "next\n", notice);
        drop(writer);
        assert_eq!(io::read_to_string(reader).unwrap(), "3 dropped\nnext\n");
    }
}
