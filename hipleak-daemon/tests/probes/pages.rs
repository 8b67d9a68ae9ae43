//! Callers for host memory.

use std::fs;

use hipleak_daemon::model::Layer;
use hipleak_testbed::{Process, Python, cache, hazards, wait_for_within};

use crate::support::*;

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn the_line_that_keeps_pages_is_named_however_they_come_unless_that_is_switched_off() {
    let dir = cache::scratch().unwrap();
    let library = dir.path().join("libhsa-runtime64.so.1");
    fs::copy(hazards::program("stand-in"), &library).unwrap();
    let start = |args: &[&str]| {
        let daemon = daemon().libraries([&library]).args(["--interval", "1s"]);
        daemon.args(args).start()
    };
    let (sampling, switched_off) = (start(&[]), start(&["--no-page-sampling"]));
    let python = Python::of("3.12");
    let leak = |(way, call)| {
        let leaker = Process::spawn(python.command("pages.py").arg(&library).arg(way));
        (leaker, way, call)
    };
    let ways = [
        ("on_the_heap", "page fault"),
        ("populated", "mmap"),
        ("shared", "page fault"),
        ("resized", "page fault"),
        ("huge", "page fault"),
    ];
    let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    let has_huge_pages = setting.is_ok_and(|setting| !setting.contains("[never]"));
    let leakers: Vec<_> = (ways.into_iter())
        .filter(|&(way, _)| way != "huge" || has_huge_pages)
        .map(leak)
        .collect();

    for (mut leaker, way, call) in leakers {
        let line = leaker.wait_for_line("line");
        let expected = format!(
            "pages.py:{} in {way} → {call}",
            &line["line ".len()..].trim()
        );
        let found = wait_for_within(time_for_a_verdict(), &expected, || {
            sampling.scrape_fresh();
            let found = report(&sampling, leaker.pid())?;
            let caller = found.caller.as_ref()?;
            (caller.share >= 0.8 && caller.path == expected).then_some(found)
        });
        assert_eq!(found.diagnosis.unwrap().layer, Layer::Heap, "{way}");
        let unsampled = report(&switched_off, leaker.pid()).unwrap();
        assert_eq!(unsampled.footprint.memory.unwrap().sites, []);
    }
}
