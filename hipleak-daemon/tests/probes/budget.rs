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

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn in_windows_a_leak_is_called_and_blamed_and_healthy_processes_are_not() {
    let rocm = Rocm::selected();
    let daemon = daemon_with_a_budget(&rocm);
    let profiler = profiler(&rocm);
    let leaker = endless(Process::spawn, &rocm, &["signal-leak", "-r", "15000"]);
    // It rises slowly and falls at once, so nearly every window sees it rise.
    let (mut sawtooth, mut held) = (hsa_puppet(&rocm), 0);

    let (start, mut costs, mut called_after) = (Instant::now(), Vec::new(), None);
    daemon.wait_for_within(time_for_a_verdict(), "the verdict", |metrics| {
        held += 50;
        if sawtooth.tell("create 50").totals().0 % 10_000 == 0 {
            sawtooth.tell(&format!("destroy {}", std::mem::take(&mut held)));
        }
        assert!(
            !metrics.is_leaking(profiler.pid(), SIGNAL)
                && !metrics.is_leaking(sawtooth.pid(), SIGNAL)
        );
        let cost = metrics.value(
            "hipleak_probe_overhead_seconds_total",
            &[("pid", &profiler.pid().to_string())],
        );
        costs.extend(
            metrics
                .value("hipleak_snapshot_timestamp_seconds", &[])
                .zip(cost),
        );
        called_after = called_after.or(metrics
            .is_leaking(leaker.pid(), SIGNAL)
            .then(|| start.elapsed()));
        called_after.filter(|_| start.elapsed() > Duration::from_secs(150))
    });

    costs.dedup();
    let in_the_minute_from = |&(from, before): &(f64, f64)| {
        costs
            .iter()
            .take_while(|(at, _)| *at <= from + 60.0)
            .last()
            .unwrap()
            .1
            - before
    };
    let dearest = costs.iter().map(in_the_minute_from).fold(0.0, f64::max) / 60.0;
    let metrics = daemon.scrape();
    let report = report(&daemon, leaker.pid()).unwrap();
    let signals = &report.resources[0];
    println!(
        "called after {:.0?} at {:.0}/s; the dearest minute cost {dearest:.4} of a core",
        called_after.unwrap(),
        signals.growth_per_second
    );
    assert!(dearest <= BUDGET);

    for pid in [profiler.pid(), leaker.pid(), sawtooth.pid()] {
        assert!(is_throttled(&metrics, pid));
        assert_eq!(accuracy(&metrics, pid), "estimated");
    }
    assert!(signals.paused_seconds > 0.0);
    assert!(
        signals.sites[0]
            .frames
            .iter()
            .any(|frame| frame.function.as_deref() == Some("signal_leak"))
    );
    assert!(daemon.status(&[]).contains("counted in windows"));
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
