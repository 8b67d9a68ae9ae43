//! `cargo xtask llama`: a real application is traced, and never called leaking.

use std::time::Duration;

use anyhow::{Result, ensure};
use hipleak_daemon::snapshot::State;
use hipleak_testbed::{Llama, Release, Rocm};

use crate::stage::{self, SIGNAL, Stage};

#[derive(clap::Args)]
pub struct Args {
    /// The ROCm release: 6.4.3 or 7.2.4
    #[arg(long, value_name = "VERSION", default_value_t = Llama::RELEASE)]
    rocm: Release,
    /// How long to watch. A slow leak takes more than 20 minutes to be called
    #[arg(long, default_value_t = 25, value_parser = clap::value_parser!(u32).range(1..))]
    minutes: u32,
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
    let mut bench = stage.namespace.spawn(&mut command);
    let pid = bench.pid();

    let metrics = stage.follow(&mut [("llama-bench", &mut bench)], |metrics, elapsed| {
        let verdict = stage::state(metrics, pid);
        ensure!(verdict != State::Leaking, "{}", stage.daemon.log());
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
    println!("\nllama-bench was traced on two null GPUs, and never called leaking");
    Ok(())
}
