//! Hosts that cannot run the probes.

use super::*;
use crate::support::*;

#[track_caller]
fn assert_one_message(mut daemon: Process, cause: &str, fix: &str) {
    assert_eq!(daemon.wait().code(), Some(1));
    let said = daemon.stderr();
    assert!(said.lines().count() == 1 && said.contains(cause) && said.contains(fix));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn without_btf_one_message_names_the_cause_and_the_fix() {
    let namespace = Namespace::create();
    namespace.run(Command::new("mount").args(["-t", "tmpfs", "none", "/sys/kernel/btf"]));
    let daemon = daemon().inside(&namespace).spawn();
    assert_one_message(daemon, "vmlinux is missing", "CONFIG_DEBUG_INFO_BTF");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn in_lockdown_one_message_names_the_cause_and_the_fix() {
    let sysfs = cache::scratch().unwrap();
    let security = sysfs.path().join("kernel/security");
    fs::create_dir_all(&security).unwrap();
    fs::write(
        security.join("lockdown"),
        "none integrity [confidentiality]\n",
    )
    .unwrap();
    let daemon = daemon().args(["--path.sysfs"]).args([sysfs.path()]).spawn();
    assert_one_message(daemon, "in lockdown", "lockdown=integrity");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn one_missing_capability_is_named_alone() {
    let state = cache::scratch().unwrap();
    let mut serve = Command::new("setpriv");
    serve.args(["--bounding-set=-sys_ptrace", "--inh-caps=-all", HIPLEAK]);
    serve.args([
        "serve",
        "--no-discovery",
        "--web.listen-address=127.0.0.1:0",
    ]);
    let daemon = Process::spawn(serve.arg("--state-dir").arg(state.path()));
    assert_one_message(daemon, "capabilities CAP_SYS_PTRACE;", "as root");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_procfs_that_is_empty_or_of_another_namespace_is_refused() {
    let empty = cache::scratch().unwrap();
    let daemon = daemon().args(["--path.procfs"]).args([empty.path()]);
    assert_one_message(daemon.spawn(), "--path.procfs", "mount the /proc");

    let mut serve = Command::new("unshare");
    serve.args([
        "--pid",
        "--fork",
        "--kill-child",
        HIPLEAK,
        "serve",
        "--no-discovery",
    ]);
    serve.args(["--web.listen-address=127.0.0.1:0", "--state-dir"]);
    let daemon = Process::spawn(serve.arg(daemon.state_dir()));
    assert_one_message(daemon, "--path.procfs", "the host's PID namespace");
}
