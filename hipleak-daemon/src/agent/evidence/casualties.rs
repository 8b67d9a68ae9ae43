//! The processes whose end must not look like a cure.

use crate::model::{Casualty, Process, Snapshot, State};
use crate::output::workload_name;

const LISTED_FOR_SECONDS: f64 = 3600.0;
const MOST_LISTED: usize = 32;

#[derive(Default)]
pub struct Casualties {
    ended_leaking: u64,
    oom_killed: u64,
    oom_killed_leaking: u64,
    /// Newest first.
    recent: Vec<Casualty>,
}

impl Casualties {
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
        log::warn!("{name}, pid {pid}, {how}{leak}; `hipleak report {pid}` has the evidence");
        self.list(process);
    }

    /// Lists one without counting it, as for those that an earlier run has counted.
    pub fn list(&mut self, process: &Process) {
        if let Some(casualty) = casualty(process) {
            // Two with one pid would be one series twice.
            self.recent.retain(|earlier| earlier.pid != casualty.pid);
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

fn casualty(process: &Process) -> Option<Casualty> {
    let ending = process.ended?;
    let leaking = process
        .resources
        .iter()
        .find(|used| used.state == State::Leaking)
        .map(|used| used.resource);
    (ending.oom_killed || leaking.is_some()).then(|| Casualty {
        pid: process.pid,
        comm: process.comm.clone(),
        workload: process.workload.clone(),
        ended_at: ending.at,
        oom_killed: ending.oom_killed,
        leaking,
    })
}
