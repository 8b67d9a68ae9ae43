//! The processes whose end must not look like a cure.

use crate::model::{Casualty, ExitStatus, Process, Snapshot, State};
use crate::output::workload_name;

const LISTED_FOR_SECONDS: f64 = 3600.0;
const MOST_LISTED: usize = 32;

#[derive(Default)]
pub struct Exits {
    ended_leaking: u64,
    oom_killed: u64,
    oom_killed_leaking: u64,
    /// Newest first.
    recent: Vec<Casualty>,
}

impl Exits {
    /// Counts, logs and lists a process that has just ended, if it is a casualty.
    pub fn count(&mut self, process: &Process) {
        let Some(casualty) = casualty(process) else {
            return;
        };
        let (leaking, killed) = (casualty.leaking.is_some(), casualty.oom_killed);
        self.ended_leaking += u64::from(leaking);
        self.oom_killed += u64::from(killed);
        self.oom_killed_leaking += u64::from(leaking && killed);

        let (name, pid) = (workload_name(&process.comm, &process.workload), process.pid);
        let how = if killed { "was OOM-killed" } else { "ended" };
        let leak = casualty
            .leaking
            .map(|resource| format!(" while it leaked {resource}"))
            .unwrap_or_default();
        let why = process
            .death
            .as_ref()
            .map_or_else(String::new, |death| death.reason.to_string());
        let words = format!(
            "{name}, pid {pid}, {how}{leak}; `hipleak report {pid}` has the evidence. {why}"
        );
        let level = if is_stopped(process) {
            log::Level::Info
        } else {
            log::Level::Warn
        };
        log::log!(level, "{}", words.trim_end());
        self.list(process);
    }

    /// Lists one without counting it, as for those that an earlier run has counted.
    pub fn list(&mut self, process: &Process) {
        let Some(casualty) = casualty(process).filter(|_| !is_stopped(process)) else {
            return;
        };
        // Two with one pid would be one series twice.
        self.recent.retain(|earlier| earlier.pid != casualty.pid);
        if process.death.is_some() && process.earlier_deaths > 0 {
            // A crash loop is one finding, which the workload's deaths carry.
            self.recent.retain(|earlier| {
                (&earlier.comm, &earlier.workload) != (&casualty.comm, &casualty.workload)
            });
        } else if casualty.oom_killed || casualty.leaking.is_some() {
            self.recent.insert(0, casualty);
            self.recent.truncate(MOST_LISTED);
        }
    }

    pub fn fill_in(&mut self, snapshot: &mut Snapshot) {
        self.recent
            .retain(|casualty| snapshot.taken_at - casualty.ended_at < LISTED_FOR_SECONDS);
        let daemon = &mut snapshot.daemon;
        (
            daemon.ended_leaking,
            daemon.oom_killed,
            daemon.oom_killed_leaking,
        ) = (self.ended_leaking, self.oom_killed, self.oom_killed_leaking);
        daemon.casualties.clone_from(&self.recent);
    }
}

/// A clean stop is no death, and raises no alert.
fn is_stopped(process: &Process) -> bool {
    process.death.is_none() && process.exit.is_some_and(ExitStatus::is_clean_stop)
}

fn casualty(process: &Process) -> Option<Casualty> {
    let ending = process.ended?;
    let leaking = process
        .resources
        .iter()
        .find(|used| used.state == State::Leaking)
        .map(|used| used.resource);
    (ending.oom_killed || leaking.is_some() || process.death.is_some()).then(|| Casualty {
        pid: process.pid,
        comm: process.comm.clone(),
        workload: process.workload.clone(),
        ended_at: ending.at,
        oom_killed: ending.oom_killed,
        leaking,
    })
}
