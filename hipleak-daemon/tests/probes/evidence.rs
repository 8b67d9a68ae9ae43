//! Reports name the caller and the layer, and outlive both the process and the daemon.

use std::fs;
use std::process::Command;

use hipleak_daemon::catalog::Resource;
use hipleak_daemon::model::{self, Layer, Site, State};
use hipleak_daemon::store::{self, Store};
use hipleak_testbed::{Daemon, Namespace, Process, Puppet, Release, Rocm, wait_for_within};

use crate::support::*;

/// The report of a process that grows, once it is a minute old.
///
/// On a busy machine a workload falls behind, so it must also have outgrown its start-up pools.
fn report_after_a_minute(daemon: &Daemon, pid: u32) -> model::Process {
    wait_for_within(2 * time_for_a_verdict(), "a minute of growth", || {
        let report = report(daemon, pid)?;
        let age = report.observed_at - report.started_at;
        let has_leaked = report.resources.iter().any(|used| used.outstanding >= 1500);
        (age >= 60.0 && has_leaked && report.state != State::Stable).then_some(report)
    })
}

fn signal_sites(report: &model::Process) -> &[Site] {
    let mut resources = report.resources.iter();
    let signals = resources.find(|used| used.resource == Resource::HsaSignal);
    &signals.expect("signals were used").sites
}

/// Whether each of these functions calls the next on this stack.
fn has_chain(site: &Site, chain: &[&str]) -> bool {
    site.frames.windows(chain.len()).any(|frames| {
        let names = frames.iter().rev().map(|frame| frame.function.as_deref());
        names.eq(chain.iter().copied().map(Some))
    })
}

#[track_caller]
fn assert_blames(report: &model::Process, chain: &[&str]) {
    let sites = signal_sites(report);
    let blamed = sites.iter().filter(|site| has_chain(site, chain));
    let share: f64 = blamed.map(|site| site.share).sum();
    let age = report.observed_at - report.started_at;
    println!(
        "after {age:.0} s, {} has {:.1}% of the signals",
        chain.join(" -> "),
        share * 100.0
    );
    assert!(share >= 0.8, "{sites:#?}");
    assert!(has_chain(&sites[0], chain), "{sites:#?}");
}

fn layer(report: &model::Process) -> Option<Layer> {
    report.diagnosis.as_ref().map(|diagnosis| diagnosis.layer)
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn the_stream_leak_of_hip_5_2_is_put_down_to_the_runtime() {
    let rocm = Rocm::copy(Release::V5_2_3).unwrap();
    let daemon = daemon_on(&rocm).start();
    let leaker = endless(Process::spawn, &rocm, &["stream-churn", "-r", "200"]);
    let report = report_after_a_minute(&daemon, leaker.pid());
    assert_blames(&report, &["stream_churn", "hipStreamCreate"]);
    assert_eq!(layer(&report), Some(Layer::Runtime));
    let mut advisories = report.runtimes.iter().flat_map(|r| &r.advisories);
    assert!(advisories.any(|advisory| advisory.id.contains("stream")));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn forgotten_events_are_put_down_to_the_application() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let leaker = endless(Process::spawn, &rocm, &["event-leak", "-r", "200"]);
    let report = report_after_a_minute(&daemon, leaker.pid());
    assert_blames(&report, &["event_leak", "record", "hipEventRecord"]);
    assert_eq!(layer(&report), Some(Layer::Application));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_leaking_site_comes_before_a_busier_healthy_one() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let leaker = endless(Process::spawn, &rocm, &["masked-leak", "-r", "100"]);
    let report = report_after_a_minute(&daemon, leaker.pid());
    assert_blames(&report, &["signal_leak", "hsa_signal_create"]);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn signals_leaked_before_the_start_are_read_from_the_pool() {
    const LEAKED: u64 = 142_909;
    let (rocm, namespace) = (Rocm::selected(), Namespace::create());
    let mut puppet = Puppet::inside(&namespace, &rocm);
    // Freed slots keep their mark, and must not be counted.
    puppet.load(rocm.hsa()).tell("init").tell("create 152909");
    let pid = puppet.tell("destroy 10000").pid();

    let daemon = daemon().inside(&namespace).start();
    let metrics = daemon.wait_until("a scan", |metrics| accuracy(metrics, pid) == "scanned");
    let level = metrics.outstanding(pid, SIGNAL).unwrap();
    println!("ROCm {}: {LEAKED} signals read as {level}", rocm.release());
    assert!(level.abs_diff(LEAKED) <= LEAKED / 100);

    puppet.tell("create 500");
    daemon.wait_for_outstanding(pid, SIGNAL, level + 500);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_report_survives_the_killing_of_its_process_and_of_the_daemon() {
    let rocm = Rocm::selected();
    let mut daemon = daemon_on(&rocm).start();
    let mut leaker = endless(Process::spawn, &rocm, &["signal-leak", "-r", "500"]);
    let pid = leaker.pid();
    report_after_a_minute(&daemon, pid);

    leaker.kill();
    daemon.wait_until("its end to be seen", |metrics| {
        metrics.process(pid).is_none()
    });
    daemon.scrape_fresh();
    daemon.restart();

    let kept = report(&daemon, pid).expect("a report after the restart");
    assert!(kept.ended.is_some_and(|ending| !ending.oom_killed));
    assert_blames(&kept, &["signal_leak", "hsa_signal_create"]);
    assert!(
        daemon
            .report_as(pid, "markdown")
            .unwrap()
            .contains("signal_leak")
    );
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_clock_that_was_set_between_two_runs_ends_no_process() {
    let rocm = Rocm::selected();
    let mut daemon = daemon_on(&rocm).start();
    let leaker = endless(Process::spawn, &rocm, &["signal-leak", "-r", "200"]);
    let (pid, dir) = (leaker.pid(), daemon.state_dir());
    let stored = || store::stored_reports(&dir, Some(pid)).unwrap().reports;
    wait_for_within(time_for_a_verdict(), "a stored report", || stored().pop());
    daemon.process.signal(libc::SIGTERM);
    daemon.process.wait();

    let mut report = stored().pop().expect("it still grew");
    let editor = Store::open(&dir, None);
    editor.forget_report(pid, report.started_at);
    report.started_at -= 3600.0;
    editor.keep_report(report);
    drop(editor);

    daemon.restart();
    daemon.process.signal(libc::SIGTERM);
    daemon.process.wait();
    assert!(stored().iter().all(|report| report.ended.is_none()));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_read_only_state_folder_costs_a_warning_and_not_the_monitoring() {
    let (rocm, namespace) = (Rocm::selected(), Namespace::create());
    let daemon = daemon_on(&rocm).inside(&namespace);
    let state = daemon.state_dir();
    fs::create_dir(&state).unwrap();
    namespace.run(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "ro", "none"])
            .arg(&state),
    );

    let daemon = daemon.start();
    let mut puppet = Puppet::inside(&namespace, &rocm);
    puppet.load(rocm.hsa()).tell("init");
    wait_for_totals(&daemon, puppet.tell("create 100"));
    daemon.wait_for_log(state.to_str().unwrap());
    daemon.wait_for_log("Read-only file system");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_known_leaky_release_is_named_before_anything_grows() {
    let rocm = Rocm::copy(Release::V5_2_3).unwrap();
    let daemon = daemon_on(&rocm).start();
    let mut puppet = Puppet::start(&rocm);
    let pid = puppet.load(rocm.hip()).tell("events 1").pid();
    daemon.wait_until("the versions of both runtimes", |metrics| {
        metrics.select("hipleak_runtime_info", &[]).len() == 2
    });

    let status = daemon.status(&[]);
    assert!(status.contains("none leaking"), "{status}");
    assert!(status.contains("may be affected"), "{status}");
    assert!(status.lines().all(|line| line.chars().count() <= 100));
    let report = daemon.report_as(pid, "markdown").unwrap();
    assert!(report.contains("## Known leaks"), "{report}");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn arguments_and_environment_are_in_no_report_and_no_file() {
    const SECRET: &str = "hunter2";
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let mut workload = rocm.command("workload");
    workload.args(["signal-leak", "-r", "200", "-b", SECRET]);
    let leaker = Process::spawn(workload.args(FOREVER).env("TOKEN", SECRET));
    let stored = wait_for_within(time_for_a_verdict(), "a stored report", || {
        let files = fs::read_dir(daemon.state_dir()).unwrap().flatten();
        let texts: Vec<_> = files
            .flat_map(|file| fs::read_to_string(file.path()))
            .collect();
        texts.concat().contains("signal_leak").then_some(texts)
    });

    let reports = ["markdown", "html", "json"].map(|f| daemon.report_as(leaker.pid(), f).unwrap());
    assert!(reports.iter().all(|text| text.contains("signal_leak")));
    for text in reports.iter().chain(&stored) {
        assert!(!text.contains(SECRET), "{text}");
    }
}
