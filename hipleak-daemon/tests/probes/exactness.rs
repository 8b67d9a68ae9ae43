//! The counts equal those of an independent counter, whichever way the probes are attached.

use hipleak_testbed::{Daemon, Metrics, Process, Release, Rocm, field};

use crate::support::*;

/// Runs a workload's loop, then waits until the daemon and `sigcount.so` agree on all of it.
fn agree(daemon: &Daemon, rocm: &Rocm, args: &[&str]) -> (u32, Metrics) {
    let mut workload = Process::spawn(rocm.counted("workload").args(args).arg("-w"));
    workload.wait_for_line_within(time_for_a_verdict(), "end");
    let pid = workload.pid();
    // The runtime's own thread may still be destroying signals, so both are asked each time.
    let metrics = daemon.wait_until("the counts of sigcount.so", |metrics| {
        workload.send("");
        let line = workload.wait_for_line("now");
        let made = field(&line, "create") + field(&line, "amd_create");
        calls(metrics, pid, SIGNAL) == Some((made, field(&line, "destroy")))
            && metrics.outstanding(pid, SIGNAL) == Some(field(&line, "live"))
            && calls(metrics, pid, "hsa_queue").unwrap_or_default().0 == field(&line, "queues")
    });
    let (release, calls) = (rocm.release(), calls(&metrics, pid, SIGNAL).unwrap());
    println!("ROCm {release} {args:?}: both count {calls:?} signals made and destroyed");
    (pid, metrics)
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn signals_equal_the_independent_count() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    for (mode, events) in [("record-wait", 1), ("event-churn", 1), ("event-leak", 3001)] {
        let (pid, metrics) = agree(&daemon, &rocm, &[mode, "-n", "3000"]);
        assert_eq!(metrics.outstanding(pid, "hip_event"), Some(events));
        assert_eq!(metrics.outstanding(pid, "hip_stream"), Some(2));
        assert_eq!(accuracy(&metrics, pid), "exact");
    }
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn an_overflowing_ring_leaves_the_counts_exact() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).args(["--ring-size", "4096"]).start();
    agree(&daemon, &rocm, &["masked-leak", "-n", "2000"]);
    let (pid, metrics) = agree(&daemon, &rocm, &["event-wait-leak", "-n", "5000"]);
    let lost = metrics.count("hipleak_lost_total", &[("cause", "ring_full")]);
    assert!(lost > Some(0), "the ring never overflowed");
    assert_eq!(metrics.outstanding(pid, "hip_event"), Some(5001));
    assert_eq!(accuracy(&metrics, pid), "exact");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn perf_links_count_the_same() {
    let rocm = Rocm::selected();
    let daemon = daemon().libraries([rocm.hsa()]);
    let daemon = daemon.args(["--perf-links"]).start();
    let (_, metrics) = agree(&daemon, &rocm, &["event-leak", "-n", "1000"]);
    let links = |kind| metrics.count("hipleak_links", &[("kind", kind)]);
    assert!(links("perf") > Some(0));
    assert_eq!(links("uprobe_multi").unwrap_or(0), 0);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn entry_only_counts_the_same_while_no_call_fails_and_says_that_it_may_not() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).args(["--entry-only"]).start();
    let (pid, metrics) = agree(&daemon, &rocm, &["event-leak", "-n", "1000"]);
    assert_eq!(metrics.outstanding(pid, "hip_event"), Some(1001));
    assert_eq!(metrics.count("hipleak_entry_only", &[]), Some(1));
    assert_eq!(accuracy(&metrics, pid), "inexact");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn hip_5_2_loses_one_signal_with_each_stream() {
    let rocm = Rocm::copy(Release::V5_2_3).unwrap();
    let daemon = daemon_on(&rocm).start();
    let [few, many] = [50, 250].map(|streams| {
        let (pid, metrics) = agree(
            &daemon,
            &rocm,
            &["stream-churn", "-n", &streams.to_string()],
        );
        assert_eq!(
            calls(&metrics, pid, "hip_stream"),
            Some((streams + 2, streams))
        );
        metrics.outstanding(pid, SIGNAL).unwrap()
    });
    assert_eq!(many - few, 200);
}
