//! Calls that are easy to miscount.

use hipleak_daemon::text::printable;
use hipleak_testbed::{Namespace, Process, Puppet, Rocm, tools};

use crate::support::*;

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn eight_threads_create_and_eight_others_destroy() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let mut puppet = hsa_puppet(&rocm);
    puppet.tell("create 7").tell("cross 5000");
    assert_eq!(puppet.totals(), (40_007, 40_000));
    let metrics = wait_for_totals(&daemon, &puppet);
    assert_eq!(metrics.outstanding(puppet.pid(), SIGNAL), Some(7));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn failed_and_empty_calls_count_for_nothing() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let mut puppet = hsa_puppet(&rocm);
    let pid = puppet.pid();
    puppet.tell("create 3").tell("fail-hsa");
    assert_eq!(calls(&daemon.scrape_fresh(), pid, SIGNAL), Some((3, 0)));

    puppet.load(rocm.hip()).tell("allocate 4096");
    puppet.tell("events 1").tell("fail-hip");
    let metrics = daemon.scrape_fresh();
    assert_eq!(calls(&metrics, pid, "hip_event"), Some((1, 0)));
    assert_eq!(calls(&metrics, pid, "hip_device_memory"), Some((1, 0)));
    let bytes = metrics.of("hipleak_outstanding_bytes", pid, "hip_device_memory");
    assert_eq!(bytes, Some(4096));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn recycling_a_pool_from_before_the_attach_is_neither_negative_nor_growth() {
    let (rocm, namespace) = (Rocm::selected(), Namespace::create());
    let mut puppet = Puppet::inside(&namespace, &rocm);
    puppet.load(rocm.hsa()).tell("init").tell("create 1000");
    let daemon = daemon().inside(&namespace).start();
    wait_until_probed(&daemon, &puppet.process, rocm.hsa());

    let pid = puppet.pid();
    for round in 1..=4 {
        // Reading a count fails on a negative one. A scan also finds a few of HSA's own signals.
        for (command, made, most) in [("destroy", round - 1, 100), ("create", round, 1100)] {
            puppet.tell(&format!("{command} 1000"));
            let metrics = daemon.wait_until("the calls", |metrics| {
                calls(metrics, pid, SIGNAL) == Some((made * 1000, round * 1000))
            });
            let level = metrics.outstanding(pid, SIGNAL).unwrap();
            assert!(level <= most, "{level} after {command} {round}");
            assert_eq!(metrics.of("hipleak_leak_state", pid, SIGNAL), Some(0));
        }
    }
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn only_the_last_shutdown_frees_everything() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let mut puppet = hsa_puppet(&rocm);
    let pid = puppet.pid();
    puppet.tell("init").tell("create 500").tell("shut-down");
    assert_eq!(daemon.scrape_fresh().outstanding(pid, SIGNAL), Some(500));
    puppet.tell("shut-down");
    daemon.wait_for_outstanding(pid, SIGNAL, 0);
    puppet.tell("init").tell("create 5");
    daemon.wait_for_outstanding(pid, SIGNAL, 5);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_hostile_process_name_stays_text_everywhere() {
    const NAME: &[u8] = b"\"\n<b>\xff\x1b[2J\\|`";
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let mut puppet = Puppet::start(&rocm);
    puppet.rename(NAME).load(rocm.hsa());
    let pid = puppet.tell("init").tell("create 1").pid();

    let metrics = daemon.wait_for_outstanding(pid, SIGNAL, 1);
    assert_eq!(metrics.process(pid).unwrap().label("comm"), printable(NAME));
    assert_eq!(report(&daemon, pid).unwrap().comm, printable(NAME));
    promtool_accepts(&metrics.text);

    for page in [daemon.get("/"), daemon.report_as(pid, "html").unwrap()] {
        assert!(page.contains("&lt;b&gt;"), "{page}");
        assert!(!page.contains("<b>\\xff"), "{page}");
    }
    for text in [
        daemon.status(&[]),
        daemon.report_as(pid, "markdown").unwrap(),
    ] {
        assert!(text.contains("xff"), "{text}");
        assert!(!text.contains(['\x1b', '\u{fffd}']), "{text}");
    }
    assert!(!daemon.log().contains(['\x1b', '\u{fffd}']));
}

fn promtool_accepts(scrape: &str) {
    let mut promtool = Process::spawn(tools::promtool().unwrap().args(["check", "metrics"]));
    promtool.send(scrape.trim_end());
    promtool.close_input();
    assert!(promtool.wait().success());
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_name_is_fixed_at_first_export_so_that_alerts_keep_their_identity() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let mut puppet = hsa_puppet(&rocm);
    wait_for_totals(&daemon, puppet.tell("create 1"));
    let metrics = wait_for_totals(&daemon, puppet.rename("other").tell("create 1"));
    assert_eq!(
        metrics.process(puppet.pid()).unwrap().label("comm"),
        "puppet"
    );
}
