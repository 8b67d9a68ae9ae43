//! Files that people and disks can change: a stored report or history, a reply of Prometheus, and
//! the web configuration. Every input is tried as each, and whatever is accepted is put to use.
#![no_main]

use std::net::Ipv4Addr;
use std::path::Path;

use clap::Parser;
use hipleak_daemon::analysis::verdict::{Detector, Sample, Sensitivity, Unit};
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

libfuzzer_sys::fuzz_target!(init: seed_history(), |input: &[u8]| {
    let path = scratch_file("state/report-1-1.json", input);
    stored_report();
    if let Ok(mut detector) = serde_json::from_slice(input) {
        carry_on(&mut detector, 600..610);
    }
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

/// Goes on with a leak, in the given seconds.
fn carry_on(detector: &mut Detector, seconds: std::ops::Range<u32>) {
    for at in seconds.map(f64::from) {
        let (value, cpu_seconds) = (at * 3000.0, Some(at));
        let sample = Sample {
            at,
            value,
            cpu_seconds,
        };
        detector.observe(sample, Sensitivity::Normal);
    }
    assert_one_line(&detector.verdict().reason);
    detector.history();
}

/// No fixture holds a history, so the fuzzer's first one is made here.
fn seed_history() {
    let mut detector = Detector::new(Unit::Objects);
    carry_on(&mut detector, 450..600);
    scratch_file("seeds/history", serde_json::to_vec(&detector).unwrap());
}
