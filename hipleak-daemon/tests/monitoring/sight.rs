//! Which of a real daemon's troubles the rules react to. An alert that is pending counts, which
//! spares the minutes that it would wait.

use std::collections::BTreeSet;
use std::fs;

use hipleak_testbed::{Daemon, Namespace, Puppet, Rocm, wait_until};
use serde_json::json;

use crate::support::prometheus::{Prometheus, job};
use crate::support::{HIPLEAK, shipped};

fn watch(daemon: &Daemon) -> Prometheus {
    Prometheus::start(json!({
        "rule_files": [shipped("dashboards/alerts.yml")],
        "scrape_configs": [job("hipleak", daemon.address)],
    }))
}

/// The warnings and pages that are pending or firing.
fn alerts(prometheus: &Prometheus) -> BTreeSet<String> {
    let series = prometheus.query(r#"ALERTS{severity!="info"}"#);
    let names = series.iter().map(|s| s["metric"]["alertname"].as_str());
    names.map(|name| name.unwrap().to_owned()).collect()
}

#[track_caller]
fn wait_for_alerts(prometheus: &Prometheus, names: &[&str]) {
    wait_until(&format!("just the alerts {names:?}"), || {
        alerts(prometheus).iter().eq(names)
    });
}

/// Waits until the rules have run on enough scrapes to see anything that has happened so far.
fn settle(prometheus: &Prometheus) {
    let scrapes = || {
        let counted = prometheus.query("changes(hipleak_snapshot_timestamp_seconds[1h])");
        counted.first()?["value"][1].as_str()?.parse::<u32>().ok()
    };
    let before = scrapes().unwrap_or(0);
    wait_until("three more scrapes", || scrapes() >= Some(before + 3));
}

#[test]
#[ignore = "needs root, BPF and Prometheus; run cargo xtask test"]
fn a_late_process_a_burst_and_lost_samples_raise_nothing() {
    let rocm = Rocm::selected();
    let mut puppet = Puppet::start(&rocm);
    puppet.load(rocm.hsa()).tell("init").tell("create 100");
    let daemon = Daemon::builder(HIPLEAK).libraries(rocm.libraries());
    let mut daemon = daemon.args(["--ring-size", "4096"]).start();
    let prometheus = watch(&daemon);
    settle(&prometheus);

    // The ring overflows while nobody drains it.
    daemon.process.signal(libc::SIGSTOP);
    puppet.tell("create 25000");
    daemon.process.signal(libc::SIGCONT);
    for trouble in [
        "hipleak_process_late == 1",
        r#"hipleak_lost_total{cause="ring_full"} > 0"#,
        "hipleak_outstanding_objects >= 25000",
    ] {
        wait_until(trouble, || !prometheus.query(trouble).is_empty());
    }
    settle(&prometheus);
    assert_eq!(alerts(&prometheus), BTreeSet::new());
}

#[test]
#[ignore = "needs root, BPF and Prometheus; run cargo xtask test"]
fn a_library_without_probes_and_a_dead_daemon_are_noticed() {
    let (rocm, namespace) = (Rocm::selected(), Namespace::create());
    let mut daemon = Daemon::builder(HIPLEAK).inside(&namespace).start();
    let prometheus = watch(&daemon);
    settle(&prometheus);
    wait_for_alerts(&prometheus, &[]);

    // It loads, and has none of HIP's functions.
    let hollow = rocm.dir().join("libamdhip64.so");
    fs::copy(rocm.program("sigcount"), &hollow).unwrap();
    let mut puppet = Puppet::inside(&namespace, &rocm);
    puppet.load(&hollow);
    wait_for_alerts(&prometheus, &["HipleakBlind"]);
    drop(puppet);
    wait_for_alerts(&prometheus, &[]);

    daemon.process.kill();
    wait_for_alerts(&prometheus, &["HipleakDown"]);
}
