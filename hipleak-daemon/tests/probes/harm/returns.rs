//! What a return probe breaks inside a call, and the calls that are spared one.

use std::fs;
use std::process::{Command, ExitStatus};

use hipleak_testbed::{Process, cache, hazards};

use crate::support::*;

/// Whether an entry probe can decline its return probe.
fn has_sessions() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let numbers = release.split(['.', '-']).map_while(|n| n.parse().ok());
    numbers.collect::<Vec<u32>>() >= vec![6, 13]
}

/// Does `what` inside calls that need no return probe, which must all go well. Returns how it goes
/// inside one that needs it.
fn inside_a_probed_call(what: &str) -> ExitStatus {
    let folder = cache::scratch().unwrap();
    let library = folder.path().join("libOpenCL.so.1");
    fs::copy(hazards::program("opencl-stand-in"), &library).unwrap();
    let run = |call: &str| {
        let mut interrupter = Command::new(hazards::program("interrupter"));
        Process::spawn(interrupter.arg(&library).args([what, call])).wait()
    };

    let builder = daemon().libraries([&library]);
    let entry_only = builder.clone().args(["--entry-only"]).start();
    assert!(run("event").success());
    drop(entry_only);

    let _daemon = builder.start();
    assert!(run("release").success());
    if has_sessions() {
        assert!(run("no-event").success());
    } else {
        println!("not tested before Linux 6.13: an enqueue that asks for no event");
    }
    run("event")
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_cancelled_thread_skips_its_destructors_only_under_a_return_probe() {
    assert_eq!(inside_a_probed_call("cancel").code(), Some(1));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_backtrace_stops_short_only_under_a_return_probe() {
    assert_eq!(inside_a_probed_call("backtrace").code(), Some(1));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_call_from_an_alternate_signal_stack_is_fatal_only_under_a_return_probe() {
    assert_eq!(inside_a_probed_call("altstack").code(), None);
}
