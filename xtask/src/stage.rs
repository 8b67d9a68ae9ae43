//! What `demo` and `llama` share: a daemon with its defaults, and the counts as they move.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hipleak_daemon::model::State;
use hipleak_daemon::text;
use hipleak_testbed::{Daemon, Metrics, Namespace, Process, Release};

use crate::chore;

pub const SIGNAL: &str = "hsa_signal";
const INTERVAL: Duration = Duration::from_secs(5);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Which hipleak to show.
#[derive(clap::Args)]
#[group(id = "binary")]
pub struct Args {
    /// Use this hipleak instead of building one
    #[arg(long, value_name = "PATH")]
    hipleak: Option<PathBuf>,
}

impl Args {
    /// Builds hipleak, then calls `show` as root. Anyone else starts this chore again through sudo.
    pub fn as_root(&self, release: Release, show: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let hipleak = match &self.hipleak {
            Some(path) => std::path::absolute(path)?,
            None => chore::build_hipleak(&[])?,
        };
        if chore::is_root() {
            return show(&hipleak);
        }
        let release = [(Release::VARIABLE, release.version())];
        chore::again_as_root(&release, self.hipleak.is_none().then_some(&hipleak))
    }
}

/// A daemon in a PID namespace, where it finds the programs that are started there and no others.
pub struct Stage {
    pub daemon: Daemon,
    pub namespace: Namespace,
}

impl Stage {
    /// `libraries` are probed from the start, as a host's own are.
    pub fn open(hipleak: &Path, libraries: &[PathBuf]) -> Result<Self> {
        chore::can_trace(hipleak)?;
        catch_interrupts();
        let namespace = Namespace::create();
        let daemon = Daemon::builder(hipleak)
            .libraries(libraries)
            .inside(&namespace);
        let interval = format!("--interval={}s", INTERVAL.as_secs());
        Ok(Self {
            daemon: daemon.args([interval]).start(),
            namespace,
        })
    }

    /// Prints the programs' live signals at each interval, until `is_over` says so.
    pub fn follow(
        &self,
        programs: &mut [(&str, &mut Process)],
        mut is_over: impl FnMut(&Metrics, Duration) -> Result<bool>,
    ) -> Result<Metrics> {
        print!("  time");
        for (name, _) in &*programs {
            print!("  {:>26}", format!("{name}: HSA signals"));
        }
        println!();
        let start = Instant::now();
        let mut due = start;
        loop {
            due += INTERVAL;
            while Instant::now() < due {
                std::thread::sleep(INTERVAL / 50);
                ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
            }
            for (name, program) in &mut *programs {
                ensure!(program.is_running(), "{name} ended: {}", program.stderr());
            }
            let (metrics, elapsed) = (self.daemon.scrape(), start.elapsed());
            print!(
                "{:>3}:{:02}",
                elapsed.as_secs() / 60,
                elapsed.as_secs() % 60
            );
            for (_, program) in &*programs {
                let live = metrics.outstanding(program.pid(), SIGNAL);
                let live = live.map_or("-".into(), |live| text::count(live as f64));
                print!("  {live:>17} {}", painted(state(&metrics, program.pid())));
            }
            println!();
            if is_over(&metrics, elapsed)? {
                return Ok(metrics);
            }
        }
    }

    /// Runs `hipleak status` on this terminal.
    pub fn show_status(&self) -> Result<()> {
        println!("\n$ hipleak status");

        chore::run(&mut self.daemon.command("status"))
    }
}

/// The worst state among the resources of a process.
pub fn state(metrics: &Metrics, pid: u32) -> State {
    let states = metrics.select("hipleak_leak_state", &[("pid", &pid.to_string())]);
    match states.iter().map(|state| state.value).fold(0.0, f64::max) {
        2.0.. => State::Leaking,
        1.0.. => State::Growing,
        _ => State::Stable,
    }
}

fn painted(state: State) -> String {
    let style = match state {
        State::Stable => "32",
        State::Growing => "33",
        State::Leaking => "1;31",
    };
    let name = format!("{:>8}", state.name());
    let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    if plain || !std::io::stdout().is_terminal() {
        return name;
    }
    format!("\x1b[{style}m{name}\x1b[0m")
}

/// Turns Ctrl-C into an error, so that the temporary folders and the cgroup are removed.
fn catch_interrupts() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::signal(libc::SIGINT, note as *const () as libc::sighandler_t) };
}
