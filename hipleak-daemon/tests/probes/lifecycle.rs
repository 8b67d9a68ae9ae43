//! Counts belong to a process image: from fork or exec until the last thread ends.

use std::process::Command;

use hipleak_testbed::{Namespace, Puppet, Rocm};

use crate::support::*;

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_forked_child_has_its_own_counts_and_the_parents_go_on() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let mut puppet = hsa_puppet(&rocm);
    let parent = puppet.tell("create 100").pid();

    let child = puppet.tell("fork").tell("create 7").pid();
    assert_ne!(child, parent);
    let metrics = wait_for_totals(&daemon, &puppet);
    assert_eq!(calls(&metrics, parent, SIGNAL), Some((100, 0)));

    puppet.tell("exit").tell("create 11");
    daemon.wait_for_outstanding(parent, SIGNAL, 111);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn counting_goes_on_after_the_main_thread_exits() {
    let (rocm, namespace) = (Rocm::selected(), Namespace::create());
    let daemon = daemon().inside(&namespace).start();
    let mut puppet = Puppet::inside(&namespace, &rocm);
    wait_until_probed(&daemon, &puppet.load(rocm.hsa()).process, rocm.hsa());
    wait_for_totals(&daemon, puppet.tell("init").tell("create 100"));

    // From here on /proc/PID shows a zombie that maps nothing, which must not cost it its probes.
    puppet.tell("exit-main");
    for _ in 0..10 {
        daemon.scrape_fresh();
        wait_for_totals(&daemon, puppet.tell("create 11"));
    }
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_process_whose_main_thread_exited_before_the_start_is_found() {
    let (rocm, namespace) = (Rocm::selected(), Namespace::create());
    let mut puppet = Puppet::inside(&namespace, &rocm);
    let pid = puppet.load(rocm.hsa()).tell("init").tell("exit-main").pid();
    let daemon = daemon().inside(&namespace).start();
    daemon.wait_until("its calls to count", |metrics| {
        puppet.tell("create 1");
        calls(metrics, pid, SIGNAL).is_some_and(|(made, _)| made > 0)
    });
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn an_exec_starts_from_zero_under_the_new_name() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let mut puppet = Puppet::start(&rocm);
    puppet.rename("before").load(rocm.hsa()).tell("init");
    let pid = puppet.tell("create 100").pid();
    let metrics = wait_for_totals(&daemon, &puppet);
    assert_eq!(metrics.process(pid).unwrap().label("comm"), "before");

    puppet.tell("exec").load(rocm.hsa()).tell("init");
    assert_eq!(puppet.tell("create 7").pid(), pid);
    let metrics = wait_for_totals(&daemon, &puppet);
    assert_eq!(metrics.outstanding(pid, SIGNAL), Some(7));
    assert_eq!(metrics.process(pid).unwrap().label("comm"), "puppet");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_reused_pid_starts_from_zero() {
    let (rocm, namespace) = (Rocm::selected(), Namespace::create());
    let daemon = daemon_on(&rocm).inside(&namespace).start();
    // A thread of the daemon may take the id first; then the next puppet gets another try.
    let with_id_5000 = || {
        hipleak_testbed::wait_for("a puppet with the id 5000", || {
            let rewind = "echo 4999 >/proc/sys/kernel/ns_last_pid";
            namespace.run(Command::new("sh").args(["-c", rewind]));
            Some(Puppet::inside(&namespace, &rocm)).filter(|puppet| puppet.pid() == 5000)
        })
    };
    for (name, count) in [("first", 100), ("second", 7)] {
        let mut puppet = with_id_5000();
        puppet.rename(name).load(rocm.hsa()).tell("init");
        let metrics = wait_for_totals(&daemon, puppet.tell(&format!("create {count}")));
        assert_eq!(metrics.outstanding(5000, SIGNAL), Some(count));
        assert_eq!(metrics.process(5000).unwrap().label("comm"), name);
    }
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn every_series_of_an_ended_process_goes() {
    let rocm = Rocm::selected();
    let daemon = daemon_on(&rocm).start();
    let mut puppet = hsa_puppet(&rocm);
    wait_for_totals(&daemon, puppet.tell("create 100"));
    drop(puppet);
    let metrics = daemon.wait_until("its series to go", |metrics| {
        let mut samples = metrics.samples.iter();
        samples.all(|sample| sample.label("pid").is_empty())
    });
    assert_eq!(metrics.count("hipleak_exported_processes", &[]), Some(0));
    assert_eq!(metrics.count("hipleak_ended_leaking_total", &[]), Some(0));
}
