//! `cargo xtask demo`: hipleak beside a healthy and a leaking HIP program, with no GPU.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hipleak_daemon::snapshot::{self, State};
use hipleak_daemon::text;
use hipleak_testbed::{Daemon, Metrics, Namespace, Process, Release, Rocm};

use crate::{chore, setup};

const RESOURCE: &str = "hsa_signal";
const PROGRESS_EVERY: Duration = Duration::from_secs(5);
const GIVE_UP_AFTER: Duration = Duration::from_mins(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    setup: setup::Args,
    /// Show this hipleak instead of building one
    #[arg(long, value_name = "PATH")]
    hipleak: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let release = args.setup.rocm;
    for program in ["nullgpu", "workload"] {
        release.program(program)?;
    }
    let hipleak = match &args.hipleak {
        Some(path) => std::path::absolute(path)?,
        None => chore::build_hipleak(&[])?,
    };
    if chore::is_root() {
        return show(&hipleak, release);
    }
    eprintln!("Everything is built. Loading probes needs root");
    let mut again = chore::as_root(std::env::current_exe()?, &[])?;
    again.args(["demo", "--rocm", release.version(), "--hipleak"]);
    chore::run(again.arg(hipleak))
}

fn show(hipleak: &Path, release: Release) -> Result<()> {
    chore::run(Command::new(hipleak).arg("doctor")).context("hipleak cannot work on this host")?;

    // In a PID namespace, the daemon finds these two programs and nothing else.
    let (rocm, namespace) = (Rocm::copy(release)?, Namespace::create());
    let daemon = Daemon::builder(hipleak).inside(&namespace);
    let daemon = daemon.args(["--interval", "5s"]).start();
    let start = |name: &str, mode: &str, rate: &str| -> Result<Process> {
        let alias = rocm.dir().join(name);
        symlink(rocm.program("workload"), &alias)?;
        let mut workload = Command::new(alias);
        workload.args([mode, "-n", "100000000", "-r", rate]);
        Ok(namespace.spawn(workload.envs(rocm.environment(&[]))))
    };
    let mut programs = [
        start("healthy", "event-churn", "1000")?,
        start("forgetful", "event-leak", "3500")?,
    ];
    println!(
        "\nTwo programs now use the real ROCm {release} libraries on a simulated GPU. Both create \
         and\nrecord HIP events; the forgetful one never destroys them. hipleak was told of \
         neither.\nIt calls a leak once the growth has lasted, which takes two to three minutes.\n\n\
         Watch at http://{}/\n",
        daemon.address
    );

    let metrics = watch(&daemon, &mut programs)?;
    let [healthy, forgetful] = programs.each_ref().map(Process::pid);
    ensure!(
        state(&metrics, healthy) != State::Leaking,
        "hipleak called the healthy program leaking"
    );
    println!("\n$ hipleak status\n{}", daemon.status(&[]));
    explain(&serde_json::from_value(daemon.report(forgetful)?)?)?;

    println!("\nThe alert, in the log and for Prometheus:");
    let log = daemon.log();
    let logged = log.lines().filter(|line| line.contains("leaking"));
    let exported = metrics.text.lines();
    let exported = exported.filter(|l| l.starts_with("hipleak_leak_state{") && l.ends_with(" 2"));
    for line in logged.chain(exported) {
        println!("  {line}");
    }
    Ok(())
}

/// Prints the counts until the second program is called leaking.
fn watch(daemon: &Daemon, programs: &mut [Process; 2]) -> Result<Metrics> {
    println!(
        "        live HSA signals\n  time  {:>20}  {:>20}",
        "healthy", "forgetful"
    );
    let start = Instant::now();
    while start.elapsed() < GIVE_UP_AFTER {
        std::thread::sleep(PROGRESS_EVERY);
        let metrics = daemon.scrape();
        let seconds = start.elapsed().as_secs();
        print!("{:>3}:{:02}", seconds / 60, seconds % 60);
        for program in &mut *programs {
            ensure!(
                program.is_running(),
                "a program ended: {}",
                program.stderr()
            );
            let live = metrics.outstanding(program.pid(), RESOURCE).unwrap_or(0);
            let state = state(&metrics, program.pid()).name();
            print!("  {:>11} {state:>8}", text::count(live as f64));
        }
        println!();
        if state(&metrics, programs[1].pid()) == State::Leaking {
            return Ok(metrics);
        }
    }
    anyhow::bail!("no leak was called in {GIVE_UP_AFTER:?}:\n{}", daemon.log())
}

fn state(metrics: &Metrics, pid: u32) -> State {
    match metrics.of("hipleak_leak_state", pid, RESOURCE) {
        Some(2) => State::Leaking,
        Some(1) => State::Growing,
        _ => State::Stable,
    }
}

/// The heart of the report: which layer leaks, and who made the objects.
fn explain(report: &snapshot::Process) -> Result<()> {
    println!("From `hipleak report {}`:", report.pid);
    if let Some(diagnosis) = &report.diagnosis {
        println!("  {}", diagnosis.reason);
    }
    let mut resources = report.resources.iter();
    let signals = resources.find(|used| used.resource.name() == RESOURCE);
    let site = signals.and_then(|signals| signals.sites.first());
    let site = site.context("the report names no call site")?;
    println!("  {:.0}% of the signals were made by:", site.share * 100.0);
    for frame in &*site.frames {
        if let Some(function) = &frame.function {
            println!("    {function:<28} {}", frame.module);
        }
    }
    Ok(())
}
