//! The `hipleak` command.

fn main() -> std::process::ExitCode {
    hipleak_daemon::cli::main()
}
