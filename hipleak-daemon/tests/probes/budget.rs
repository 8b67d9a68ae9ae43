//! Past the overhead budget a resource is counted in windows, and the verdicts still hold.

use std::time::{Duration, Instant};

use hipleak_testbed::{Daemon, Metrics, Process, Rocm};

use crate::support::*;

const BUDGET: f64 = 0.02;

fn daemon_with_a_budget(rocm: &Rocm) -> Daemon {
    let options = ["--overhead-budget", &BUDGET.to_string(), "--interval", "1s"];
    Daemon::builder(HIPLEAK)
        .libraries(rocm.libraries())
        .args(options)
        .start()
}

/// Stands for a profiler that makes a signal for every dispatch. It is past the budget on any CPU.
fn profiler(rocm: &Rocm) -> Process {
    endless(Process::spawn, rocm, &["signal-churn", "-r", "150000"])
}

fn is_throttled(metrics: &Metrics, pid: u32) -> bool {
    metrics.of("hipleak_throttled", pid, SIGNAL) == Some(1)
}

/// The snapshot's time, and the seconds that probes have cost a process until then.
fn cost_so_far(metrics: &Metrics, pid: u32) -> Option<(f64, f64)> {
    let cost = metrics.value(
        "hipleak_probe_overhead_seconds_total",
        &[("pid", &pid.to_string())],
    );
    metrics
        .value("hipleak_snapshot_timestamp_seconds", &[])
        .zip(cost)
}

fn dearest_minute(costs: &[(f64, f64)]) -> f64 {
    let minute_from = |&(from, before): &(f64, f64)| {
        costs[costs.partition_point(|(at, _)| *at <= from + 60.0) - 1].1 - before
    };
    costs.iter().map(minute_from).fold(0.0, f64::max)
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn in_windows_a_leak_is_called_and_blamed_and_healthy_processes_are_not() {
    let rocm = Rocm::selected();
    let daemon = daemon_with_a_budget(&rocm);
    let profiler = profiler(&rocm);
    let leaker = endless(Process::spawn, &rocm, &["signal-leak", "-r", "15000"]);
    // It rises for a while and falls at once, so most windows miss the fall.
    let (mut sawtooth, mut teeth) = (hsa_puppet(&rocm), (1..=15).cycle());
    let pids = [profiler.pid(), leaker.pid(), sawtooth.pid()];

    let (start, mut costs) = (Instant::now(), Vec::new());
    let (mut called_after, mut pauses_shown) = (None, false);
    let limit = 2 * time_for_a_verdict();
    let called_after = daemon.wait_for_within(limit, "the verdict and the pauses", |metrics| {
        sawtooth.tell("create 2000");
        if teeth.next() == Some(15) {
            sawtooth.tell("destroy 30000");
        }
        for healthy in [profiler.pid(), sawtooth.pid()] {
            assert!(!metrics.is_leaking(healthy, SIGNAL));
        }
        let shows_pause =
            |&pid: &u32| is_throttled(metrics, pid) && accuracy(metrics, pid) == "estimated";
        pauses_shown = pauses_shown
            || (pids.iter().all(shows_pause) && daemon.status(&[]).contains("counted in windows"));
        costs.extend(cost_so_far(metrics, profiler.pid()));
        let elapsed = start.elapsed();
        called_after = called_after.or(metrics.is_leaking(leaker.pid(), SIGNAL).then_some(elapsed));
        called_after.filter(|_| pauses_shown && elapsed > Duration::from_secs(150))
    });

    let report = report(&daemon, leaker.pid()).unwrap();
    let signals = &report.resources[0];
    let mut callers = signals.sites[0].frames.iter();
    assert!(callers.any(|frame| frame.function.as_deref() == Some("signal_leak")));
    assert!(signals.paused_seconds > 0.0);
    println!(
        "called after {called_after:.0?} at {:.0}/s; the dearest minute cost {:.4} of a core",
        signals.growth_per_second,
        dearest_minute(&costs) / 60.0
    );
    // A daemon that is starved of CPU can overshoot in one minute, so this bounds their sum.
    let minutes = (start.elapsed().as_secs_f64() / 60.0).ceil();
    assert!(costs.last().unwrap().1 <= BUDGET * 60.0 * minutes);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn once_the_load_is_gone_counting_resumes_from_the_true_level() {
    let rocm = Rocm::selected();
    let daemon = daemon_with_a_budget(&rocm);
    let (profiler, mut bystander) = (profiler(&rocm), hsa_puppet(&rocm));
    let pid = bystander.pid();
    daemon.wait_for_within(time_for_a_verdict(), "a pause", |metrics| {
        is_throttled(metrics, pid).then_some(())
    });
    bystander.tell("create 5000");
    drop(profiler);

    let level =
        daemon.wait_for_within(time_for_a_verdict(), "a scan after the pauses", |metrics| {
            metrics
                .outstanding(pid, SIGNAL)
                .filter(|_| accuracy(metrics, pid) == "scanned")
        });
    assert!(level.abs_diff(5000) <= 50, "{level}");
    bystander.tell("create 7");
    assert!(!is_throttled(
        &daemon.wait_for_outstanding(pid, SIGNAL, level + 7),
        pid
    ));
}
