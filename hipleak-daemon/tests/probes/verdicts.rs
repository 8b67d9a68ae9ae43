//! Verdicts and forecasts on live processes. These take minutes, nearly all of it waiting.

use std::os::unix::process::ExitStatusExt;
use std::time::Instant;

use hipleak_testbed::{Cgroup, Daemon, Namespace, Process, Release, Rocm};

use crate::support::*;

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_loop_whose_destroys_are_dropped_is_called_leaking_and_its_healthy_twin_is_not() {
    let rocm = Rocm::selected();
    // From HIP 7 on, a loop of event records keeps making and destroying signals, so dropping the
    // destroys imitates the leak of 7.1.0. Earlier releases reuse theirs, and need HSA's own loop.
    let args: &[_] = match rocm.release() {
        Release::V7_2_4 => &["record-wait", "-r", "10000", "-s", "1000"],
        _ => &["signal-churn", "-r", "3000"],
    };
    // Every option has its default: it finds the libraries itself, and keeps its overhead budget.
    let namespace = Namespace::create();
    let daemon = Daemon::builder(HIPLEAK).inside(&namespace);
    let daemon = daemon.args(["--interval", "5s"]).start();
    let [healthy, leaker] = ["0", "1"].map(|drop_every| {
        let mut workload = rocm.counted("workload");
        workload.args(args).args(FOREVER);
        let mut workload = namespace.spawn(workload.env("SIGCOUNT_DROP", drop_every));
        workload.wait_for_line("start");
        workload
    });

    let start = Instant::now();
    let metrics = daemon.wait_for_within(time_for_a_verdict(), "the verdict", |metrics| {
        assert!(!metrics.is_leaking(healthy.pid(), SIGNAL));
        let leaking = metrics.is_leaking(leaker.pid(), SIGNAL);
        leaking.then(|| metrics.clone())
    });
    let [kept, lost] = [&healthy, &leaker].map(|p| metrics.outstanding(p.pid(), SIGNAL).unwrap());
    println!(
        "called after {:.0?} at {lost} signals; the twin has {kept}",
        start.elapsed()
    );
    assert!(
        calls(&metrics, healthy.pid(), SIGNAL).unwrap().1 > 10_000,
        "the twin was idle"
    );

    daemon.wait_for_log("leaking");
    let log = daemon.log();
    let alerts = log.lines().filter(|line| line.contains("is leaking"));
    let alerts: Vec<_> = alerts.collect();
    assert_eq!(alerts.len(), 1);
    assert!(alerts[0].contains(&leaker.pid().to_string()) && alerts[0].contains(SIGNAL));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_restart_keeps_the_verdict() {
    let (rocm, namespace) = (Rocm::selected(), Namespace::create());
    let daemon = daemon_on(&rocm).args(["--sensitivity", "high"]);
    let mut daemon = daemon.inside(&namespace).start();
    let leaker = endless(
        |c| namespace.spawn(c),
        &rocm,
        &["signal-leak", "-r", "2000"],
    );
    let pid = leaker.pid();
    let before = daemon.wait_for_within(time_for_a_verdict(), "the verdict", |metrics| {
        let level = metrics.outstanding(pid, SIGNAL);
        level.filter(|_| metrics.is_leaking(pid, SIGNAL))
    });

    daemon.process.signal(libc::SIGTERM);
    assert!(daemon.process.wait().success());
    daemon.restart();
    // One scrape that said otherwise would resolve the alert.
    daemon.wait_until("the level to be restored and to rise on", |metrics| {
        let level = metrics.outstanding(pid, SIGNAL);
        assert!(level.is_none() || metrics.is_leaking(pid, SIGNAL));
        level > Some(before + 20_000)
    });
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn an_oom_kill_is_forecast_at_half_time_and_counted() {
    let rocm = Rocm::selected();
    let cgroup = Cgroup::create("leaker.service").unwrap();
    cgroup.limit_memory(512 << 20).unwrap();
    let daemon = daemon_on(&rocm).args(["--sensitivity", "high"]).start();
    // About 4 MiB a second.
    let args = ["heavy-leak", "-r", "1000", "-b", "4096"];
    let mut leaker = endless(|c| Process::spawn(cgroup.holds(c)), &rocm, &args);

    let (start, pid) = (Instant::now(), leaker.pid().to_string());
    let mut forecasts = Vec::new();
    let lifetime = daemon.wait_for_within(2 * time_for_a_verdict(), "the OOM kill", |metrics| {
        let labels = [("pid", &*pid), ("limit", "cgroup_memory")];
        let now = start.elapsed().as_secs_f64();
        forecasts.push((now, metrics.value("hipleak_exhaustion_seconds", &labels)));
        (!leaker.is_running()).then_some(now)
    });
    assert_eq!(leaker.wait().signal(), Some(libc::SIGKILL));

    let half_time = forecasts.into_iter().find(|(at, _)| *at >= lifetime / 2.0);
    let (at, forecast) = half_time.unwrap();
    let (forecast, left) = (forecast.expect("a forecast at half time"), lifetime - at);
    println!("at {at:.0} s the forecast was {forecast:.1} s; it lived another {left:.1} s");
    assert!((forecast - left).abs() <= 0.2 * left);

    let metrics = daemon.wait_until("the kill to be counted", |metrics| {
        metrics.count("hipleak_oom_killed_total", &[("state", "leaking")]) == Some(1)
    });
    assert_eq!(metrics.count("hipleak_ended_leaking_total", &[]), Some(1));
    let casualty = [("pid", &*pid), ("cause", "oom_kill"), ("resource", SIGNAL)];
    assert!(
        metrics
            .value("hipleak_casualty_timestamp_seconds", &casualty)
            .is_some()
    );
    assert!(
        report(&daemon, leaker.pid())
            .unwrap()
            .ended
            .unwrap()
            .oom_killed
    );
}
