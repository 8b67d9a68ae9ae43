//! The command under test. It keeps hipleak's input and output, and gets its signals.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitOptions};

use super::Ended;
use crate::cli::descriptors::FormerLimit;
use crate::cli::signals::{Received, Signals};

/// The signals to catch: all but the first are passed on.
pub const SIGNALS: &[Signal] = &[
    Signal::CHILD,
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
];

pub struct Child(Pid);

impl Child {
    pub fn start(command: &[OsString], signals: &Signals, limit: FormerLimit) -> Result<Self> {
        let (program, arguments) = command.split_first().context("no command")?;
        // A terminal's signal would never reach a command that starts after it.
        let mut early = std::iter::from_fn(|| signals.take());
        ensure!(
            early.all(|received| received.signal == Signal::CHILD),
            "a signal came before {} was started",
            program.display()
        );
        // Descendants whose parents end then stay hipleak's own, and so stay in the run.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let mut command = Command::new(program);
        signals.spare(command.args(arguments));
        limit.hand_to(&mut command);
        let child = command
            .spawn()
            .with_context(|| format!("cannot start {}", program.display()))?;
        Ok(Self(Pid::from_child(&child)))
    }

    pub fn pid(&self) -> u32 {
        self.0.as_raw_pid().cast_unsigned()
    }

    /// Passes signals on and reaps orphans. Says so once the command has ended.
    pub fn attend(&mut self, signals: &Signals) -> Option<Ended> {
        while let Some(received) = signals.take() {
            if is_to_pass_on(&received) {
                let _ = rustix::process::kill_process(self.0, received.signal);
            }
        }
        let mut reaped = std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok()?);
        let (_, status) = reaped.find(|&(pid, _)| pid == self.0)?;
        let status = ExitStatus::from_raw(status.as_raw());
        let failure = (!status.success()).then(|| format!("the command failed ({status})"));
        Some(Ended { failure })
    }
}

/// A terminal signals the command by itself, but tells only a session's leader of a hang-up.
fn is_to_pass_on(received: &Received) -> bool {
    let leads_session = || rustix::process::getsid(None) == Ok(rustix::process::getpid());
    match received.signal {
        Signal::CHILD => false,
        Signal::HUP if leads_session() => true,
        _ => !received.from_terminal,
    }
}
