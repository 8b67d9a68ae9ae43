//! What a healthy application loses: `llama-bench` on two null GPUs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hipleak_testbed::command::output;
use hipleak_testbed::{Daemon, Llama, Process, Rocm};
use serde_json::Value;

use super::figures::{Spread, table, turns};
use super::tracers::Tracers;

const ROUNDS: usize = 12;
const TOKENS: [&str; 4] = ["-p", "0", "-n", "128"];
const STRETCH: Duration = Duration::from_secs(10);

/// Two untraced copies of ROCm and a traced one take turns. The untraced pair shows the noise.
pub fn compare(tracers: &Tracers) -> Result<()> {
    table(
        "llama-bench",
        "Run | Tokens per second | Slower than untraced, %",
    );
    let llama = Llama::install()?;
    let copy = || Rocm::copy(Llama::RELEASE);
    let copies = [copy()?, copy()?, copy()?];
    let hipleak = tracers.hipleak().libraries(copies[2].libraries()).start();
    let mut rounds = [[0.0; 3]; ROUNDS];
    for (round, rates) in rounds.iter_mut().enumerate() {
        for turn in turns(copies.len(), round) {
            rates[turn] = tokens_per_second(&llama, &copies[turn])?;
        }
    }
    for (index, name) in ["Untraced", "Untraced again", "hipleak"].iter().enumerate() {
        let rate = Spread::of(rounds.map(|rates| rates[index]));
        let loss = Spread::of(rounds.map(|rates| 100.0 * (1.0 - rates[index] / rates[0])));
        println!("| {name} | {rate:.1} | {loss:.1} |");
    }

    let mut bench = llama.bench(&copies[2], &[])?;
    let mut bench = Process::spawn(bench.args(TOKENS).args(["-r", "100000"]));
    let (earlier, later) = (
        estimate_after_a_stretch(&hipleak, &bench),
        estimate_after_a_stretch(&hipleak, &bench),
    );
    ensure!(bench.is_running(), "llama-bench ended: {}", bench.stderr());
    let share = (later.1 - earlier.1) / (later.0 - earlier.0);
    println!(
        "\nBy hipleak's estimate, the probes cost it {:.1} ms until it decodes, then {:.1} µs a second.",
        earlier.1 * 1e3,
        share * 1e6
    );
    Ok(())
}

fn tokens_per_second(llama: &Llama, rocm: &Rocm) -> Result<f64> {
    let mut bench = llama.bench(rocm, &[])?;
    let result = output(bench.args(TOKENS).args(["-r", "3", "-o", "json"]))?;
    let result: Value = serde_json::from_str(&result)?;
    result[0]["avg_ts"]
        .as_f64()
        .context("llama-bench gave no rate")
}

/// When the snapshot was taken, and the seconds that the probes had cost the process by then.
fn estimate_after_a_stretch(hipleak: &Daemon, process: &Process) -> (f64, f64) {
    std::thread::sleep(STRETCH);
    let pid = process.pid().to_string();
    hipleak.wait_for("llama-bench to be traced", |metrics| {
        let cost = metrics.value("hipleak_probe_overhead_seconds_total", &[("pid", &pid)]);
        let taken_at = metrics.value("hipleak_snapshot_timestamp_seconds", &[]);
        taken_at.zip(cost)
    })
}
