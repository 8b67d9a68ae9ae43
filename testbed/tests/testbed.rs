//! The testbed's own parts work, with no hipleak involved.

use std::process::Command;

use hipleak_testbed::{Namespace, Pocl, Process, Rocm, command, field, tools};

#[test]
#[ignore = "needs ROCm unpacked; run cargo xtask test"]
fn hip_runs_on_the_null_gpu_from_a_private_copy() {
    let rocm = Rocm::selected();
    let args = ["event-leak", "-n", "500", "-z"];
    let mut workload = Process::spawn(rocm.counted("workload").args(args));
    assert!(field(&workload.wait_for_line("end"), "live") >= 500);
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", workload.pid())).unwrap();
    for library in rocm.libraries() {
        assert!(maps.contains(library.to_str().unwrap()), "{maps}");
    }
}

#[test]
#[ignore = "needs PoCL unpacked; run cargo xtask test"]
fn pocl_builds_and_runs_a_kernel() {
    let pocl = Pocl::copy().unwrap();
    let mut smoke = Process::spawn(&mut pocl.command("smoke"));
    smoke.send("");
    assert_eq!(smoke.wait_for_line(""), "42");
}

#[test]
#[ignore = "needs tools unpacked; run cargo xtask test"]
fn the_tools_start() {
    use tools::{alertmanager, prometheus, promtool, tsc};
    for tool in [prometheus, promtool, alertmanager, tsc] {
        command::output(tool().unwrap().arg("--version")).unwrap();
    }
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_namespace_shows_only_its_own_processes() {
    let namespace = Namespace::create();
    let cat = namespace.spawn(&mut Command::new("cat"));
    assert_eq!(cat.pid(), 2);
    let listed = namespace.run(Command::new("sh").args(["-c", "echo /proc/[0-9]*"]));
    assert_eq!(listed, "/proc/1 /proc/2 /proc/3\n");
}
