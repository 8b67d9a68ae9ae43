//! How the daemon refuses to start, and what it leaves behind when it ends.

use std::net::TcpListener;
use std::process::Command;

use hipleak_testbed::{Process, Rocm, cache, wait_until};

use crate::support::*;

/// Checks that a daemon ends with this code, having said one thing that holds all these words.
#[track_caller]
fn refuses(mut daemon: Process, code: i32, words: &[&str]) {
    assert_eq!(daemon.wait().code(), Some(code));
    let said = daemon.stderr();
    let message = said.lines().next().unwrap_or_default();
    assert!(words.iter().all(|word| message.contains(word)));
    // After wrong usage comes a pointer to --help.
    assert!(code == 2 || said.lines().count() == 1);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn without_privileges_it_names_them_and_how_to_get_them() {
    let state = cache::scratch().unwrap();
    let mut serve = Command::new("setpriv");
    serve.args(["--bounding-set=-all", "--inh-caps=-all", HIPLEAK, "serve"]);
    serve.args(["--no-discovery", "--web.listen-address=127.0.0.1:0"]);
    serve.arg("--state-dir").arg(state.path());
    refuses(Process::spawn(&mut serve), 1, &["SYS_ADMIN", "root"]);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn with_the_port_taken_it_names_the_address_and_the_option() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let serve = daemon().args(["--web.listen-address", &address]).spawn();
    refuses(serve, 1, &[&address, "in use", "--web.listen-address"]);
}

#[test]
fn a_bad_value_is_wrong_usage_and_names_its_option() {
    for (option, value) in [
        ("--interval", "soon"),
        ("--interval", "0s"),
        ("--ring-size", "100"),
        ("--web.listen-address", "127.0.0.1:99999"),
        ("--disable-runtime", "vulkan"),
    ] {
        refuses(daemon().args([option, value]).spawn(), 2, &[option, value]);
    }
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn however_it_ends_the_process_runs_on_with_no_probe_left() {
    for (signal, code) in [(libc::SIGKILL, None), (libc::SIGTERM, Some(0))] {
        let rocm = Rocm::selected();
        let mut daemon = daemon_on(&rocm).start();
        let mut puppet = hsa_puppet(&rocm);
        wait_for_totals(&daemon, puppet.tell("create 100"));
        assert!(has_breakpoints(&puppet.process, &rocm.hsa()));

        // The signal arrives while sixteen threads are in and out of probed calls.
        puppet.process.send("cross 10000");
        daemon.process.signal(signal);
        assert_eq!(daemon.process.wait().code(), code);
        puppet.process.wait_for_line("ok");

        wait_until("the breakpoints to go", || {
            !has_breakpoints(&puppet.process, &rocm.hsa())
        });
        assert_eq!(puppet.tell("destroy 100").totals(), (80_100, 80_100));
    }
}

#[test]
fn every_variable_may_hold_its_default_or_nothing() {
    let mut hipleak = hipleak_daemon::cli::command();
    hipleak.build();
    for use_default in [true, false] {
        let mut serve = Command::new(HIPLEAK);
        for option in hipleak.find_subcommand("serve").unwrap().get_arguments() {
            let default = option.get_default_values().first().filter(|_| use_default);
            serve.envs(
                option
                    .get_env()
                    .zip(Some(default.cloned().unwrap_or_default())),
            );
        }
        // This stops it just after the options are parsed.
        serve.args(["serve", "--group=no such group"]);
        refuses(Process::spawn(&mut serve), 1, &["no such group"]);
    }
}
