//! The project's chores. Each is a module with `Args` and `run`.

mod bench;
mod chore;
mod cuda;
mod demo;
mod ebpf;
mod llama;
mod release;
mod setup;
mod stage;
mod test;
mod vm;
mod vmalert;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Watch hipleak catch a leak in real HIP libraries, with no GPU
    Demo(demo::Args),
    /// Set up and run all tests
    Test(test::Args),
    /// Measure what hipleak costs, beside bpftrace
    Bench(bench::Args),
    /// Watch llama.cpp's llama-bench on two null GPUs, which fetches 5.4 GB
    Llama(llama::Args),
    /// Rebuild, check or lint the probes
    Ebpf(ebpf::Args),
    /// Check hipleak on an NVIDIA GPU, with PyTorch
    Cuda(cuda::Args),
    /// Build the packages, the tarball, the image and the chart
    Release(release::Args),
    /// Check the release under real systemd, Kubernetes and Slurm, in qemu
    Vm(vm::Args),
    /// Run the alert rules' tests in Debian unstable's vmalert
    Vmalert,
    /// Fetch and build all that the tests need
    Setup(setup::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Demo(args) => demo::run(&args),
        Task::Test(args) => test::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::Llama(args) => llama::run(&args),
        Task::Ebpf(args) => ebpf::run(&args),
        Task::Cuda(args) => cuda::run(&args),
        Task::Release(args) => release::run(&args),
        Task::Vm(args) => vm::run(&args),
        Task::Vmalert => vmalert::run(),
        Task::Setup(args) => setup::run(&args),
    }
}
