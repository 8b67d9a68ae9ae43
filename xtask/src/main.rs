//! The project's chores. Each is a module with `Args` and `run`.

mod chore;
mod setup;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Fetch and build all that the tests need, without root
    Setup(setup::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Setup(args) => setup::run(&args),
    }
}
