//! Files that people and disks can change: a stored report, a recording with the histories that it
//! goes on from, a reply of Prometheus, and the web configuration. Every input is tried as each, and
//! whatever is accepted is put to use.
#![no_main]

use std::net::Ipv4Addr;
use std::path::Path;

use clap::Parser;
use hipleak_daemon::cli::backtest;
use hipleak_daemon::output::report::{self, Format};
use hipleak_daemon::server;
use hipleak_daemon::store;
use hipleak_fuzz::{assert_one_line, scratch, scratch_file};

#[derive(Parser)]
struct Backtest {
    #[command(flatten)]
    args: backtest::Args,
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let path = scratch_file("state/report-1-1.json", input);
    stored_report();
    let Backtest { args } = Backtest::parse_from([Path::new("backtest"), &path]);
    let server = server::Server::bind((Ipv4Addr::LOCALHOST, 0).into(), Some(&path));
    for error in [backtest::run(&args).err(), server.err()].iter().flatten() {
        assert_one_line(&format!("{error:#}"));
    }
});

fn stored_report() {
    let stored = store::stored_reports(&scratch().join("state"), None).unwrap();
    for process in &stored.reports {
        for format in [Format::Markdown, Format::Html, Format::Json] {
            report::render(process, format);
        }
        report::summary(process).lines().for_each(assert_one_line);
    }
    for (_, problem) in &stored.unusable {
        assert_one_line(&problem.to_string());
    }
}
