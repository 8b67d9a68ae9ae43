//! `cargo xtask demo`: hipleak beside a healthy and a leaking HIP program, with no GPU.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hipleak_daemon::model::{self, State};
use hipleak_testbed::{Cgroup, Daemon, Process, Release, Rocm};

use crate::setup;
use crate::stage::{self, SIGNAL, Stage};

const MEMORY_LIMIT: u64 = 2 << 30;
const GIVE_UP_AFTER: Duration = Duration::from_mins(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    setup: setup::Args,
    #[command(flatten)]
    stage: stage::Args,
    /// Keep the leaker's report in this folder, as Markdown, HTML and JSON
    #[arg(long, value_name = "DIR")]
    reports: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let release = args.setup.rocm;
    for program in ["nullgpu", "workload"] {
        release.program(program)?;
    }
    if let Some(dir) = &args.reports {
        fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    }
    args.stage.as_root(release, |hipleak| {
        show(hipleak, release, args.reports.as_deref())
    })
}

fn show(hipleak: &Path, release: Release, reports: Option<&Path>) -> Result<()> {
    let rocm = Rocm::copy(release)?;
    // A memory limit gives the leak a time left. The demo does without one where it must.
    let service = Cgroup::create("forgetful.service").ok();
    let service = service.filter(|cgroup| cgroup.limit_memory(MEMORY_LIMIT).is_ok());
    let stage = Stage::open(hipleak, &rocm.libraries())?;
    let daemon = &stage.daemon;
    let start = |name: &str, mode: &str, rate: &str, cgroup: Option<&Cgroup>| -> Result<Process> {
        let alias = rocm.dir().join(name);
        symlink(rocm.program("workload"), &alias)?;
        let mut workload = Command::new(alias);
        workload.args([mode, "-n", "100000000", "-r", rate]);
        if let Some(cgroup) = cgroup {
            cgroup.holds(&mut workload);
        }
        Ok(stage.namespace.spawn(workload.envs(rocm.environment(&[]))))
    };
    let mut healthy = start("healthy", "event-churn", "300", None)?;
    let mut forgetful = start("forgetful", "event-leak", "1500", service.as_ref())?;
    let (healthy_pid, pid) = (healthy.pid(), forgetful.pid());
    println!(
        "\nTwo programs now use the real ROCm {release} libraries on a simulated GPU. Both create and\n\
         record HIP events; the forgetful one never destroys them. hipleak was told of neither.\n\
         It calls a leak once the growth has outlasted any warm-up, here in under two minutes.\n\n\
         The same in a browser: http://{}/\n",
        daemon.address
    );

    let programs = &mut [("healthy", &mut healthy), ("forgetful", &mut forgetful)];
    let metrics = stage.follow(programs, |metrics, elapsed| {
        ensure!(
            stage::state(metrics, healthy_pid) != State::Leaking,
            "hipleak called the healthy program leaking"
        );
        ensure!(
            elapsed < GIVE_UP_AFTER,
            "no leak was called; is this machine too busy?\n{}",
            daemon.log()
        );
        Ok([SIGNAL, "hip_event"]
            .iter()
            .all(|resource| metrics.is_leaking(pid, resource)))
    })?;
    stage.show_status()?;
    explain(&serde_json::from_value(daemon.report(pid)?)?)?;
    if let Some(dir) = reports {
        keep_reports(daemon, pid, dir)?;
    }

    println!("\nThe alert, in the log and for Prometheus:");
    let log = daemon.log();
    let alert = format!("is leaking {SIGNAL}");
    for line in log.lines().filter(|line| line.contains(&alert)) {
        println!(
            "  {}",
            line.replace(". ", ".\n    ")
                .replacen("warning: ", "warning:\n    ", 1)
        );
    }
    for line in metrics.text.lines() {
        if line.starts_with("hipleak_leak_state{") && line.ends_with(" 2") {
            println!("  {line}");
        }
    }
    Ok(())
}

/// The heart of the report: which layer leaks, and who made the objects.
fn explain(report: &model::Process) -> Result<()> {
    println!("\nFrom `hipleak report {}`:", report.pid);
    if let Some(diagnosis) = &report.diagnosis {
        println!("  {}", diagnosis.reason);
    }
    let mut resources = report.resources.iter();
    let signals = resources.find(|used| used.resource.name() == SIGNAL);
    let site = signals.and_then(|signals| signals.sites.first());
    let site = site.context("the report names no call site")?;
    println!("  {:.0}% of the signals were made by:", site.share * 100.0);
    for frame in &*site.frames {
        if let Some(function) = &frame.function {
            println!("    {function:<24} {}", frame.module);
            if function == "main" {
                break;
            }
        }
    }
    Ok(())
}

fn keep_reports(daemon: &Daemon, pid: u32, dir: &Path) -> Result<()> {
    for (format, extension) in [("markdown", "md"), ("html", "html"), ("json", "json")] {
        let file = dir.join("report").with_extension(extension);
        fs::write(&file, daemon.report_as(pid, format)?)
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    println!("  The whole report is in {}", dir.display());
    Ok(())
}
