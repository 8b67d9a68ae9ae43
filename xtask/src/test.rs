//! `cargo xtask test`: sets up, builds as the user, and is root only to run the ignored tests.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use hipleak_testbed::Release;

use crate::chore::{self, Executable, as_root, cargo, output};
use crate::{ebpf, setup};

/// The slow tests wait for verdicts, so many more of them than there are cores can run at once.
const THREADS: &str = "--test-threads=12";

/// The test binaries that have those.
const LONG: [&str; 2] = ["probes", "monitoring"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    setup: setup::Args,
    /// Trust the committed probes, which saves building the BPF linker
    #[arg(long)]
    no_ebpf_check: bool,
    /// Run only the tests whose names hold one of these
    filters: Vec<String>,
}

impl Args {
    /// The filters, less the tests in modules such as `only_on_6_4_3` that are for another release.
    fn selection(&self) -> Vec<String> {
        let others = Release::ALL.into_iter().filter(|&it| it != self.setup.rocm);
        let skips = others.map(|it| format!("--skip=only_on_{}", it.version().replace('.', "_")));
        self.filters.iter().cloned().chain(skips).collect()
    }
}

pub fn run(args: &Args) -> Result<()> {
    // Fetching mostly waits, so the probes are built meanwhile.
    let (set_up, fresh_object) = std::thread::scope(|scope| {
        let set_up = scope.spawn(|| setup::run(&args.setup));
        let fresh_object = if args.no_ebpf_check {
            Ok(None)
        } else {
            ebpf::check()
        };
        (
            set_up.join().expect("the thread does not panic"),
            fresh_object,
        )
    });
    set_up?;
    let fresh_object =
        fresh_object.context("cannot check the probes; --no-ebpf-check goes on without")?;
    let cargo_test = || {
        let mut test = cargo("test");
        test.args(["--locked", "--workspace", "--no-fail-fast"]);
        test.envs(fresh_object.iter().map(|path| ("HIPLEAK_BPF_OBJECT", path)));
        test
    };
    let built = chore::executables(cargo_test().arg("--no-run"))?;
    let mut total = tally(cargo_test().args(["--quiet", "--"]).args(&args.filters))?;

    let hipleak = built.iter().find(|e| e.name == "hipleak" && !e.is_test);
    let hipleak = &hipleak.context("cargo built no hipleak")?.path;
    let (binaries, count) = with_ignored_tests(&built, &args.selection())?;
    let mut not_run = String::new();
    let permission = (count > 0).then(|| {
        eprintln!("The remaining tests load probes, so they run as root");
        chore::can_trace(hipleak)
    });
    if let Some(Err(reason)) = permission {
        eprintln!("NOT RUN: {count} tests that need root and BPF. {reason:#}");
        not_run = format!(", {count} not run");
    } else {
        // The crates' own tests are brief but hungry, and would starve those that watch a leak.
        let (brief, long): (Vec<_>, Vec<_>) = binaries
            .into_iter()
            .partition(|binary| !LONG.contains(&&*binary.name));
        total.add(run_ignored(&brief, args)?);
        total.add(run_ignored(&long, args)?);
    }

    println!("{} passed, {} failed{not_run}", total.passed, total.failed);
    let in_ci = std::env::var_os("CI").is_some();
    if total.failed > 0 || total.passed == 0 || (in_ci && !not_run.is_empty()) {
        std::process::exit(1);
    }
    Ok(())
}

/// The test binaries that have such tests, and how many there are in all.
fn with_ignored_tests<'a>(
    built: &'a [Executable],
    filters: &[String],
) -> Result<(Vec<&'a Executable>, usize)> {
    let (mut binaries, mut count) = (Vec::new(), 0);
    for binary in built.iter().filter(|binary| binary.is_test) {
        let mut list = Command::new(&binary.path);
        let list = output(list.args(["--ignored", "--list"]).args(filters))?;
        let tests = list.lines().filter(|line| line.ends_with(": test")).count();
        binaries.extend((tests > 0).then_some(binary));
        count += tests;
    }
    Ok((binaries, count))
}

/// Runs the binaries side by side.
fn run_ignored(binaries: &[&Executable], args: &Args) -> Result<Tally> {
    let run_one = |binary: &Executable| {
        let release = [(Release::VARIABLE, args.setup.rocm.version())];
        let mut test = as_root(&binary.path, &release)?;
        test.args(["--ignored", THREADS]).args(args.selection());
        tally(test.current_dir(&binary.package_dir))
    };
    std::thread::scope(|scope| {
        let spawn = |binary| scope.spawn(move || run_one(binary));
        let running: Vec<_> = binaries.iter().copied().map(spawn).collect();
        let mut total = Tally::default();
        for thread in running {
            total.add(thread.join().expect("the thread does not panic")?);
        }
        Ok(total)
    })
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Tally {
    passed: usize,
    failed: usize,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
    }

    fn parse(line: &str) -> Option<Self> {
        let summary = line.strip_prefix("test result: ")?;
        let before = |word| summary.split_once(word)?.0.rsplit(' ').next()?.parse().ok();
        Some(Self {
            passed: before(" passed")?,
            failed: before(" failed")?,
        })
    }
}

/// Runs tests, passing their output on and adding up their results.
fn tally(tests: &mut Command) -> Result<Tally> {
    let mut child = tests.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut total = Tally::default();
    for line in BufReader::new(child.stdout.take().context("no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        total.add(Tally::parse(&line).unwrap_or_default());
    }
    // A binary that crashes prints no result.
    if !child.wait()?.success() {
        total.failed = total.failed.max(1);
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally_of(script: &str) -> (usize, usize) {
        let mut shell = Command::new("sh");
        let total = tally(shell.args(["-c", script])).unwrap();
        (total.passed, total.failed)
    }

    #[test]
    fn a_result_line_is_read() {
        let read = Tally::parse("test result: FAILED. 12 passed; 3 failed; 1 ignored").unwrap();
        assert_eq!((read.passed, read.failed), (12, 3));
        assert_eq!(Tally::parse("test a::passed ... ok"), None);
    }

    #[test]
    fn a_crash_without_a_result_is_a_failure() {
        assert_eq!(tally_of("exit 101"), (0, 1));
    }
}
