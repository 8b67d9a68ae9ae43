//! How long a tracer takes to stop while a process uses the probed files.

use std::time::Duration;

use hipleak_testbed::{Process, Rocm};

use super::figures::{Spread, milliseconds, table};
use super::tracers::{Tracers, stop};

const ROUNDS: usize = 5;

pub fn compare(tracers: &Tracers, scales: &[u64]) {
    table("Stopping", "Tracer | Attached to | Runs | Stop, ms");
    for &scale in scales {
        let copies: Vec<_> = (0..scale).map(|_| Rocm::selected()).collect();
        let _users: Vec<_> = copies.iter().map(resting_user).collect();
        let libraries = copies.iter().flat_map(Rocm::libraries);
        let hipleak = tracers.hipleak().libraries(libraries);
        let all = format!("all of HSA and HIP, {scale} of each");

        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            ours.push(stop(&mut hipleak.clone().start().process));
            theirs.extend((scale == 1).then(|| stop(&mut Tracers::bpftrace(&copies[0]))));
        }
        row("hipleak", &all, &ours);
        if scale == 1 {
            row("bpftrace", "3 functions of HSA", &theirs);
            let slow = stop(&mut hipleak.args(["--perf-links"]).start().process);
            row("hipleak --perf-links", &all, &[slow]);
        }
    }
}

fn resting_user(rocm: &Rocm) -> Process {
    let mut workload = rocm.command("workload");
    let mut user = Process::spawn(workload.args(["event-churn", "-n", "1", "-w"]));
    user.wait_for_line("end");
    user
}

fn row(tracer: &str, attached: &str, times: &[Duration]) {
    let spread = Spread::of(times.iter().copied().map(milliseconds));
    println!("| {tracer} | {attached} | {} | {spread:.0} |", times.len());
}
