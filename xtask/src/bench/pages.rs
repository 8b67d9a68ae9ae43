//! What sampling its pages costs a process, beside a twin that hipleak does not know of.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use hipleak_testbed::{Process, Python, cache, field, hazards, wait_until};

use super::figures::{Spread, table, turns};
use super::tracers::{PYTHON, Tracers};

/// Long enough for several of the sampler's pauses.
const SPELL: Duration = Duration::from_secs(30);
const SPELLS: usize = 5;
/// The pages that `pages.py` brings in for a request.
const FAULTS: f64 = 32.0 * 128.0;

pub fn compare(tracers: &Tracers) -> Result<()> {
    table(
        "Sampling pages",
        "Process | Faults a second of CPU time | CPU time lost, % | hipleak's estimate, %",
    );
    let dir = cache::scratch()?;
    let libraries = ["libhsa-runtime64.so.1", "twin.so"].map(|name| dir.path().join(name));
    for library in &libraries {
        fs::copy(hazards::program("stand-in"), library)?;
    }
    let daemon = tracers.hipleak().libraries([&libraries[0]]).start();
    let python = Python::fetch(PYTHON)?;
    for (name, steps) in [("Only faults", 0), ("Computes too", 2_000_000)] {
        let start = |library| Process::spawn(python.command("pages.py").arg(library).arg("timed"));
        let (mut twins, mut served) = (libraries.each_ref().map(start), 0);
        let pid = twins[0].pid();
        let mut round = || {
            let mut seconds = [0.0; 2];
            for twin in turns(2, served) {
                twins[twin].send(&steps.to_string());
                let line = twins[twin].wait_for_line(&format!("served {served} "));
                seconds[twin] = field(&line, "nanoseconds") as f64 / 1e9;
            }
            served += 1;
            seconds
        };
        let report = || daemon.report(pid).unwrap_or_default();
        wait_until("sampled pages", || {
            (0..10).for_each(|_| _ = round());
            report()["footprint"]["memory"]["sites"][0].is_object()
        });
        let estimate = || report()["overhead_seconds"].as_f64().unwrap_or(f64::NAN);
        let (before, mut rounds) = (estimate(), 0.0);
        let spells = [(); SPELLS].map(|()| {
            let (start, mut sums) = (std::time::Instant::now(), [0.0; 2]);
            while start.elapsed() < SPELL {
                let [sampled, twin] = round();
                (sums, rounds) = ([sums[0] + sampled, sums[1] + twin], rounds + 1.0);
            }
            sums
        });
        let lost = Spread::of(spells.map(|[sampled, twin]| (sampled / twin - 1.0) * 100.0));
        let time: f64 = spells.iter().map(|[_, twin]| twin).sum();
        let (rate, estimated) = (rounds * FAULTS / time, (estimate() - before) / time * 100.0);
        println!("| {name} | {rate:.0} | {lost} | {estimated:.2} |");
    }
    Ok(())
}
