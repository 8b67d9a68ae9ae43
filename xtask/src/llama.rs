//! `cargo xtask llama`: a real application is traced, and raises no false alarm.

use std::time::Duration;

use anyhow::{Result, ensure};
use hipleak_daemon::catalog::Resource;
use hipleak_daemon::model::{Process, ResourceUse, State};
use hipleak_testbed::{Llama, Release, Rocm};

use crate::stage::{self, SIGNAL, Stage};

#[derive(clap::Args)]
pub struct Args {
    /// The ROCm release: 6.4.3 or 7.2.4
    #[arg(long, value_name = "VERSION", default_value_t = Llama::RELEASE)]
    rocm: Release,
    /// How long to watch. A slow leak takes more than 20 minutes to be called
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    minutes: u32,
    /// Use no HIP graphs, whose updates really leak, so that nothing at all may be called leaking
    #[arg(long)]
    no_graphs: bool,
    #[command(flatten)]
    stage: stage::Args,
}

pub fn run(args: &Args) -> Result<()> {
    Llama::check(args.rocm)?;
    let llama = Llama::install()?;
    args.rocm.program("nullgpu")?;
    args.stage.as_root(args.rocm, |hipleak| {
        watch(&Stage::open(hipleak, &[])?, &llama, args)
    })
}

fn watch(stage: &Stage, llama: &Llama, args: &Args) -> Result<()> {
    let rocm = Rocm::copy(args.rocm)?;
    let mut command = llama.bench(&rocm, &[])?;
    // A prompt and an answer, over and over.
    command.args(["-p", "0", "-n", "0", "-pg", "64,256", "-r", "1000000"]);
    if args.no_graphs {
        command.env("GGML_CUDA_DISABLE_GRAPHS", "1");
    }
    let mut bench = stage.namespace.spawn(&mut command);
    let pid = bench.pid();

    let mut was_called = false;
    let metrics = stage.follow(&mut [("llama-bench", &mut bench)], |metrics, elapsed| {
        if stage::state(metrics, pid) == State::Leaking {
            let report: Process = serde_json::from_value(stage.daemon.report(pid)?)?;
            let is_right = |used: &ResourceUse| {
                used.state != State::Leaking || (!args.no_graphs && is_graph_update_leak(used))
            };
            ensure!(
                report.resources.iter().all(is_right),
                "{}",
                stage.daemon.log()
            );
            was_called = true;
        }
        Ok(elapsed >= Duration::from_mins(args.minutes.into()))
    })?;
    stage.show_status()?;
    for resource in [SIGNAL, "hip_stream", "hip_device_memory"] {
        let held = metrics.outstanding(pid, resource);
        ensure!(held > Some(0), "no {resource} of llama-bench was counted");
    }
    ensure!(
        bench.stderr().contains("found 2 ROCm devices"),
        "llama-bench did not use both GPUs:\n{}",
        bench.stderr()
    );
    let outcome = if was_called {
        "called leaking only for the known hip-graph-update-leak"
    } else {
        "never called leaking"
    };
    println!("\nllama-bench was traced on two null GPUs, and {outcome}");
    Ok(())
}

/// Whether most of the objects are the memory that HIP takes for each update of a graph.
fn is_graph_update_leak(used: &ResourceUse) -> bool {
    let from_updates = used.sites.iter().filter(|site| {
        let mut functions = site.frames.iter().filter_map(|f| f.function.as_deref());
        functions.any(|function| function == "hipGraphExecUpdate")
    });
    used.resource == Resource::HsaMemory && from_updates.map(|site| site.share).sum::<f64>() > 0.5
}
