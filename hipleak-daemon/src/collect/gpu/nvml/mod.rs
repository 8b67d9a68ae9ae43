//! NVIDIA's video memory, from NVML.
//!
//! A child process makes the calls. A static hipleak could not load the library itself, a call that
//! hangs or crashes costs only the child, and the child's end closes every GPU for certain.

mod helper;
mod library;
mod reply;
#[cfg(test)]
mod tests;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use helper::Helper;
use library::Library;
use reply::Reply;

use super::GpuMemory;

#[derive(Clone, Copy)]
struct Timing {
    /// One reply serves all processes for this long.
    fresh: Duration,
    /// A caller waits this long. A slower reply is picked up by a later call.
    patience: Duration,
    /// A helper that is silent for this long is killed. Waking many GPUs takes many seconds.
    hung: Duration,
    /// The rest after a failure.
    retry: Duration,
}

const TIMING: Timing = Timing {
    fresh: Duration::from_millis(500),
    patience: Duration::from_secs(1),
    hung: Duration::from_secs(45),
    retry: Duration::from_secs(15),
};

pub struct Nvml {
    own_folders: Vec<PathBuf>,
    rootfs: PathBuf,
    timing: Timing,
    helper: Option<Helper>,
    /// No other starts until this one is gone, so that a hung driver collects only one.
    stopping: Option<Helper>,
    /// The latest outcome, and until when it holds.
    latest: Option<(Result<Reply, String>, Instant)>,
    logged: Option<String>,
}

impl Nvml {
    /// Opens nothing yet.
    pub fn new(rootfs: &Path) -> Self {
        let folders = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let own_folders = std::env::split_paths(&folders).filter(|folder| folder.is_absolute());
        Self {
            own_folders: own_folders.collect(),
            rootfs: rootfs.to_owned(),
            timing: TIMING,
            helper: None,
            stopping: None,
            latest: None,
            logged: None,
        }
    }

    /// The memory of the first of these pids that NVML lists, or why NVML cannot be read.
    pub fn memory_of(&mut self, pids: [u32; 2]) -> Result<Option<GpuMemory>, String> {
        let current = (self.latest.take()).filter(|(_, until)| Instant::now() < *until);
        let current = current.unwrap_or_else(|| self.query());
        let reply = self.latest.insert(current).0.as_ref();
        Ok(reply.map_err(String::clone)?.memory_of(pids))
    }

    /// Lets go of the GPUs, without waiting. A later call reaps the helper.
    pub fn close(&mut self) {
        self.stopping = self.stopping.take().or_else(|| self.helper.take());
        self.stopping.take_if(Helper::stop);
    }

    fn query(&mut self) -> (Result<Reply, String>, Instant) {
        let timing = self.timing;
        let (mut lasts, mut is_slow) = (timing.fresh, false);
        let reply = self
            .open()
            .and_then(|helper| match helper.ask(timing.patience) {
                Ok(text) => Reply::parse(&text),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    is_slow = helper.silence() < timing.hung;
                    Err("it does not answer".to_owned())
                }
                Err(error) => Err(error.to_string()),
            });
        if let Err(why) = &reply
            && !is_slow
        {
            if self.logged.as_ref() != Some(why) {
                log::warn!("cannot read NVML, so NVIDIA's VRAM is unknown: {why}");
                self.logged = Some(why.clone());
            }
            self.close();
            lasts = timing.retry;
        }
        (reply, Instant::now() + lasts)
    }

    fn open(&mut self) -> Result<&mut Helper, String> {
        self.stopping.take_if(Helper::stop);
        let helper = match self.helper.take() {
            Some(helper) => helper,
            None if self.stopping.is_some() => return Err("it does not answer".to_owned()),
            None => {
                let library = Library::find(&self.own_folders, &self.rootfs)
                    .ok_or("libnvidia-ml.so.1 is in no system folder that only root can write")?;
                Helper::start(&library).map_err(|error| format!("cannot start it: {error}"))?
            }
        };
        Ok(self.helper.insert(helper))
    }
}
