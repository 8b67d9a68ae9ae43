//! How long `hipleak backtest` takes over twelve hours of recording.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::figures::{mib, table};

const SAMPLES: u64 = 12 * 3600 / 5;
const PROCESSES: u64 = 50;

pub fn run(hipleak: &Path, scales: &[u64]) -> Result<()> {
    table(
        "Replay of twelve hours; one process in ten leaks",
        "Processes | CPU time, s | Peak memory, MiB | Called leaking",
    );
    for processes in scales.iter().map(|scale| scale * PROCESSES) {
        let before = children();
        let mut backtest = Command::new(hipleak);
        let backtest = backtest
            .args(["backtest", "--json"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = backtest.spawn()?;
        let input = child.stdin.take().context("no input")?;
        record(BufWriter::new(&input), processes)?;
        // It has read all but a pipe's worth, and an ended process tells no peak.
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id()))?;
        let peak = status.lines().find_map(|line| {
            line.strip_prefix("VmHWM:")?
                .trim_end_matches("kB")
                .trim()
                .parse::<u64>()
                .ok()
        });
        drop(input);
        let output = child.wait_with_output()?;
        ensure!(output.status.success(), "the backtest failed");
        let outcome: Value = serde_json::from_slice(&output.stdout)?;
        let all = outcome["processes"].as_array().context("no processes")?;
        let called = all
            .iter()
            .filter(|process| process["first_warning_at"].is_u64())
            .count();
        println!(
            "| {processes} | {:.1} | {:.1} | {called} |",
            children() - before,
            mib(peak.context("no peak")? << 10)
        );
    }
    Ok(())
}

/// The CPU seconds of all children that have ended.
fn children() -> f64 {
    // SAFETY: zeroes are a valid `rusage`, which the call only writes to.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime]
        .iter()
        .map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6)
        .sum()
}

/// Each process has four resources, work in flight, noisy memory, and a reading of its usage each sample.
fn record(mut out: impl Write, processes: u64) -> io::Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    writeln!(out, r#"{{"hipleak_recording":1}}"#)?;
    for sample in 0..SAMPLES {
        let at = 1_790_000_000 + 5 * sample;
        write!(out, r#"{{"sample":{{"at":{at},"processes":["#)?;
        for pid in 1..=processes {
            let leaked = if pid % 10 == 0 { 100 * sample } else { 0 };
            let count = |level: u64| {
                let released = 1000 * sample;
                format!(
                    r#"{{"acquired":{},"released":{released},"balance":{level}}}"#,
                    released + level
                )
            };
            write!(
                out,
                r#"{}{{"id":{{"pid":{pid},"start_ticks":1}},"comm":"server","started_at":1790000000,"cpu_seconds":{sample},"memory":{},"program":{pid},"calls":{{"serial":{pid},"counts":{{"hsa_signal":{},"hip_event":{},"hip_stream":{},"hip_device_memory":{{"acquired":90,"balance":90,"bytes":1000000000}}}}}}}}"#,
                if pid == 1 { "" } else { "," },
                (1 << 30) + 1000 * leaked + random.u64(..1 << 20),
                count(500 + leaked + random.u64(..60)),
                count(20 + random.u64(..8)),
                count(4),
            )?;
        }
        writeln!(out, "]}}}}")?;
        for pid in 1..=processes {
            writeln!(
                out,
                r#"{{"usage":[{{"pid":{pid},"start_ticks":1}},{{"at":{at},"amounts":{{"vram":1000000000,"descriptors":40,"mappings":900}},"headroom":[{{"limit":"host_memory","pool":0,"left":500000000000}},{{"limit":"descriptors","left":984}}]}}]}}"#
            )?;
        }
    }
    out.flush()
}
