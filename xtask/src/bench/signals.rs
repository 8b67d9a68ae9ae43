//! What tracing adds to each HSA signal, and what the tracer uses meanwhile.

use std::time::Duration;

use anyhow::{Result, ensure};
use hipleak_testbed::trials::{Load, Usage};
use hipleak_testbed::{Daemon, Metrics, Process, Python, Release, Rocm};

use super::figures::{Spread, mib, milliseconds, table, turns};
use super::tracers::{NO_BUDGET, PYTHON, Tracers, stop};

const SIGNAL: &str = "hsa_signal";
const ROUNDS: usize = 25;
const SIGNALS_PER_ROUND: u64 = 4000;
const FLOOD: u64 = 10_000_000;

pub fn compare(tracers: &Tracers, releases: &[Release], scales: &[u64]) -> Result<()> {
    table(
        "Microseconds of CPU time per signal",
        "ROCm | Caller | Load | Signals | Untraced | bpftrace adds | hipleak adds | Ratio | hipleak's estimate",
    );
    let python = Python::fetch(PYTHON)?;
    let mut usage_rows = Vec::new();
    for &release in releases {
        for python in [None, Some(&python)] {
            for mode in ["churn", "leak"] {
                for scale in scales {
                    let batch = scale * SIGNALS_PER_ROUND;
                    usage_rows.extend(race(tracers, release, python, mode, batch)?);
                }
            }
        }
    }
    table(
        "The tracers in those runs",
        "ROCm | Caller | Load | Signals | Tracer | CPU, ms | Resident, MiB | Kernel maps, MiB | Stop, ms",
    );
    println!("{}", usage_rows.join("\n"));
    Ok(())
}

/// Three processes on three copies of HSA take turns. Prints the times, and returns the usage.
fn race(
    tracers: &Tracers,
    release: Release,
    python: Option<&Python>,
    mode: &str,
    batch: u64,
) -> Result<[String; 2]> {
    let copy = || Rocm::copy(release);
    let copies = [copy()?, copy()?, copy()?];
    let mut bpftrace = Tracers::bpftrace(&copies[1]);
    let hipleak = tracers.hipleak().args(NO_BUDGET);
    let mut hipleak = hipleak.libraries(copies[2].libraries()).start();
    let mut loads = copies.each_ref().map(|rocm| match python {
        Some(python) => Load::of(Process::spawn(&mut python.load(rocm))),
        None => Load::start(rocm),
    });
    let cpu_before = [&bpftrace, &hipleak.process].map(|tracer| Usage::of(tracer).cpu);

    let mut rounds = [[0.0; 3]; ROUNDS];
    for (round, times) in rounds.iter_mut().enumerate() {
        for turn in turns(loads.len(), round) {
            times[turn] = loads[turn].tell(mode, batch).as_secs_f64() * 1e6 / batch as f64;
        }
    }

    let signals = loads[0].made;
    let metrics = wait_until_counted(&hipleak, &loads[2]);
    let pid = loads[2].process.pid().to_string();
    let estimate = metrics.value("hipleak_probe_overhead_seconds_total", &[("pid", &pid)]);
    let caller = python.map_or("C", |_| "Python");
    let run = format!("{release} | {caller} | {mode} | {signals}");
    let spread = |of: fn([f64; 3]) -> f64| Spread::of(rounds.map(of));
    println!(
        "| {run} | {} | {} | {} | {} | {:.2} |",
        spread(|[untraced, ..]| untraced),
        spread(|[untraced, bpftrace, _]| bpftrace - untraced),
        spread(|[untraced, _, hipleak]| hipleak - untraced),
        spread(|[untraced, bpftrace, hipleak]| (hipleak - untraced) / (bpftrace - untraced)),
        estimate.unwrap_or(f64::NAN) * 1e6 / signals as f64,
    );

    let usage_row = |name, tracer: &mut Process, cpu_before: Duration| {
        let usage = Usage::of(tracer);
        format!(
            "| {run} | {name} | {:.0} | {:.1} | {:.1} | {:.0} |",
            milliseconds(usage.cpu.saturating_sub(cpu_before)),
            mib(usage.resident),
            mib(usage.kernel),
            milliseconds(stop(tracer)),
        )
    };
    let rows = [
        usage_row("bpftrace", &mut bpftrace, cpu_before[0]),
        usage_row("hipleak", &mut hipleak.process, cpu_before[1]),
    ];
    let counted = bpftrace.wait_for_line(&format!("@acquired[{}]", loads[1].process.pid()));
    ensure!(
        counted.ends_with(&format!(" {signals}")),
        "bpftrace says {counted} of {signals} signals"
    );
    Ok(rows)
}

fn wait_until_counted(hipleak: &Daemon, load: &Load) -> Metrics {
    hipleak.wait_until("an exact count", |metrics| {
        metrics.of("hipleak_acquired_total", load.process.pid(), SIGNAL) == Some(load.made)
    })
}

pub fn flood(tracers: &Tracers) {
    table(
        "A flood of leaked signals",
        "Leaked | Counted | The leaker's CPU, s | CPU, ms | Resident, MiB | Its peak, MiB | Kernel maps, MiB",
    );
    let rocm = Rocm::selected();
    let hipleak = tracers.hipleak().args(NO_BUDGET);
    let hipleak = hipleak.libraries(rocm.libraries()).start();
    let mut load = Load::start(&rocm);
    let took = load.tell("leak", FLOOD);
    let counted = wait_until_counted(&hipleak, &load).outstanding(load.process.pid(), SIGNAL);
    let usage = Usage::of(&hipleak.process);
    println!(
        "| {} | {} | {:.0} | {:.0} | {:.1} | {:.1} | {:.1} |",
        load.made,
        counted.unwrap_or_default(),
        took.as_secs_f64(),
        milliseconds(usage.cpu),
        mib(usage.resident),
        mib(usage.peak_resident),
        mib(usage.kernel),
    );
}
