//! `hipleak doctor` tries what the daemon needs, and lists the runtimes.

use std::process::Command;

use hipleak_testbed::{Namespace, Process, Puppet, Release, Rocm};

use crate::support::*;

/// The exit code, and the lines of the output.
fn findings(mut doctor: Process) -> (Option<i32>, Vec<String>) {
    (
        doctor.wait().code(),
        doctor.stdout().lines().map(str::to_owned).collect(),
    )
}

#[track_caller]
fn assert_finds(lines: &[String], grade: &str, words: &[&str]) {
    let is_it =
        |line: &String| line.starts_with(grade) && words.iter().all(|word| line.contains(word));
    assert!(
        lines.iter().any(is_it),
        "no {grade} with {words:?} in {lines:#?}"
    );
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn it_lists_a_private_copy_with_its_gaps_and_advisories_and_probes_none() {
    let (rocm, namespace) = (Rocm::copy(Release::V5_2_3).unwrap(), Namespace::create());
    let mut puppet = Puppet::inside(&namespace, &rocm);
    puppet.load(rocm.hip());
    let (code, lines) = findings(namespace.spawn(Command::new(HIPLEAK).arg("doctor")));
    assert_eq!(code, Some(0));
    assert_finds(&lines, "ok", &["probes", "counted exactly"]);
    assert_finds(&lines, "warn", &["pid namespace", "hostPID"]);
    assert_finds(
        &lines,
        "ok",
        &[
            rocm.hip().to_str().unwrap(),
            "5.2",
            "processes: 1",
            "lacks",
            "hipLibraryLoadData",
        ],
    );
    assert_finds(
        &lines,
        "warn",
        &["may be affected", "hip-stream-destroy-leak", "upgrade"],
    );
    assert!(!has_breakpoints(&puppet.process, &rocm.hip()));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn it_fails_with_the_fix_where_the_daemon_would() {
    let mut unprivileged = Command::new("setpriv");
    unprivileged.args([
        "--bounding-set=-all",
        "--inh-caps=-all",
        HIPLEAK,
        "doctor",
        "--no-discovery",
    ]);
    let (code, lines) = findings(Process::spawn(&mut unprivileged));
    assert_eq!(code, Some(1));
    assert_finds(&lines, "FAIL", &["CAP_SYS_ADMIN", "as root"]);

    let wrong_library = ["doctor", "--no-discovery", "--library", HIPLEAK];
    let (code, lines) = findings(Process::spawn(Command::new(HIPLEAK).args(wrong_library)));
    assert_eq!(code, Some(1));
    assert_finds(
        &lines,
        "FAIL",
        &[HIPLEAK, "none of the runtimes", "check --library"],
    );
}
