//! A process that is running already. It is only watched, and gets no signal.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::Signal;

use super::Ended;
use crate::cli::signals::Signals;
use crate::collect::procfs::Host;
use crate::text;

pub struct Service {
    host: Host,
    pub pid: u32,
    pub comm: String,
    start_ticks: u64,
    length: Duration,
}

impl Service {
    pub fn find(host: Host, pid: u32, length: Duration) -> Result<Self> {
        let process = match host.process(pid) {
            Err(error) if error.kind() == ErrorKind::NotFound => bail!(
                "there is no process {pid}; give --pid as hipleak sees it, not as a container does"
            ),
            found => found.with_context(|| format!("cannot read process {pid}"))?,
        };
        Ok(Self {
            pid,
            comm: text::printable(&process.stat().comm),
            start_ticks: process.stat().start_ticks,
            host,
            length,
        })
    }

    /// Says so once the time since `start` is up, the process has ended, or hipleak is told to stop.
    pub fn attend(&self, signals: &Signals, start: Instant) -> Option<Ended> {
        let is_gone = match self.host.process(self.pid) {
            Ok(process) => process.stat().start_ticks != self.start_ticks,
            Err(error) => error.kind() == ErrorKind::NotFound,
        };
        let mut received = std::iter::from_fn(|| signals.take());
        let is_stopped = received.any(|received| received.signal != Signal::CHILD);
        let failure = is_gone.then(|| {
            let time = text::duration(start.elapsed().as_secs_f64());
            format!(
                "process {} ended after {time}, before its time was up",
                self.pid
            )
        });
        (is_gone || is_stopped || start.elapsed() >= self.length).then_some(Ended { failure })
    }
}
