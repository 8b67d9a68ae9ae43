//! The testbed's trials at full size. They panic if the daemon fails them.

use std::time::Duration;

use hipleak_testbed::trials;

use super::figures::{mib, table};
use super::tracers::Tracers;

const PROCESSES: usize = 20_000;
const CONTAINERS: usize = 200;
const KILLS: u32 = 100;
/// The unwinder remembers a process for a minute, and freed memory goes back every 30 s.
const SETTLE: Duration = Duration::from_secs(95);

pub fn soak(tracers: &Tracers) {
    table(
        &format!("{PROCESSES} short-lived processes and {CONTAINERS} containers"),
        "When | Resident, MiB | Of that anonymous | Kernel maps, MiB | Map entries | Links | Descriptors | Threads",
    );
    let settle = || std::thread::sleep(SETTLE);
    let soak = trials::soak(tracers.eager_hipleak(), PROCESSES, CONTAINERS, settle);
    for (when, usage) in [
        ("At the start", soak.fresh),
        ("Halfway", soak.halfway),
        ("At the end", soak.after),
    ] {
        println!(
            "| {when} | {:.1} | {:.1} | {:.1} | {} | {} | {} | {} |",
            mib(usage.resident),
            mib(usage.anonymous),
            mib(usage.kernel),
            usage.map_entries,
            usage.links,
            usage.descriptors,
            usage.threads,
        );
    }
}

pub fn kills(tracers: &Tracers) {
    let seed = fastrand::u64(..);
    println!("\n## {KILLS} kills of the daemon, with seed {seed}\n");
    trials::kill_at_random(tracers.eager_hipleak(), KILLS, seed);
    println!("The traced process was unharmed, and the state folder opened every time.");
}
