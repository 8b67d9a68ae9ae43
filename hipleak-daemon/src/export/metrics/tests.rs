use std::collections::BTreeSet;

use super::*;
use crate::export::fixtures;

fn scrape(snapshot: &Snapshot) -> String {
    String::from_utf8(render(snapshot)).unwrap()
}

#[test]
fn scrape_matches_its_golden_file() {
    fixtures::assert_golden("metrics.txt", &scrape(&fixtures::troubled_host()));
}

#[test]
fn no_series_appears_twice() {
    let mut snapshot = fixtures::troubled_host();
    let runtimes = &mut snapshot.processes[0].runtimes;
    runtimes.extend(runtimes.clone());
    let daemon = &mut snapshot.daemon;
    daemon.libraries.extend(daemon.libraries.clone());
    let mut older = daemon.casualties[0].clone();
    older.ended_at = 7.0;
    daemon.casualties.push(older);

    let mut seen = BTreeSet::new();
    let scrape = scrape(&snapshot);
    for line in scrape.lines().filter(|line| !line.starts_with('#')) {
        let (series, value) = line.rsplit_once(' ').unwrap();
        assert!(seen.insert(series), "{series} appears twice");
        assert!(!series.starts_with("hipleak_casualty") || value != "7");
    }
}

#[test]
fn counters_exist_before_anything_happens() {
    let scrape = scrape(&Snapshot::default());
    for line in [
        "hipleak_ready 0",
        "hipleak_oom_killed_total{state=\"leaking\"} 0",
        "hipleak_lost_total{cause=\"ring_full\"} 0",
        "hipleak_gpu_faults_total{kind=\"reset\"} 0",
        "hipleak_libraries{runtime=\"cuda\",status=\"failed\"} 0",
    ] {
        assert!(scrape.lines().any(|found| found == line), "no {line}");
    }
    assert!(!scrape.contains("pid="));
}

#[test]
fn a_hostile_name_stays_inside_its_label() {
    let mut snapshot = fixtures::troubled_host();
    snapshot.processes[0].comm = "a\"} 1\nb\\".into();
    assert!(scrape(&snapshot).contains(r#"{pid="48211",comm="a\"} 1\nb\\"} 0"#));
}
