//! A `hipleak serve` that belongs to one test.

use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::Value;
use tempfile::TempDir;

use super::http;
use super::metrics::Metrics;
use super::namespace::Namespace;
use super::process::Process;
use super::wait::{patience, wait_for, wait_for_within, wait_until};
use crate::{cache, command};

/// How to start a [`Daemon`].
#[derive(Clone, Debug)]
#[must_use]
pub struct DaemonBuilder {
    hipleak: PathBuf,
    args: Vec<OsString>,
    variables: Vec<(&'static str, OsString)>,
    namespace: Option<Namespace>,
    scratch: Arc<TempDir>,
}

impl DaemonBuilder {
    /// Attaches to these files at start.
    pub fn libraries(mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        for path in paths {
            self.args.extend(["--library".into(), path.as_ref().into()]);
        }
        self
    }

    /// Adds options. They win over the harness's: a free port, and an interval of 250 ms.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args
            .extend(args.into_iter().map(|a| a.as_ref().into()));
        self
    }

    /// Sets a variable of its environment.
    pub fn env(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name, value.as_ref().into()));
        self
    }

    /// Runs it in a namespace, with discovery. Elsewhere it gets `--no-discovery`.
    pub fn inside(mut self, namespace: &Namespace) -> Self {
        self.namespace = Some(namespace.clone());
        self
    }

    /// Its state folder, which it creates itself.
    pub fn state_dir(&self) -> PathBuf {
        self.scratch.path().join("state")
    }

    /// Starts it without waiting, for a test of how it fails.
    #[track_caller]
    pub fn spawn(&self) -> Process {
        let mut serve = self.command("serve");
        serve.args(&self.args).env("HIPLEAK_INTERVAL", "250ms");
        serve.env("HIPLEAK_WEB_LISTEN_ADDRESS", "127.0.0.1:0");
        serve.envs(self.variables.clone());
        match &self.namespace {
            Some(namespace) => namespace.spawn(&mut serve),
            None => Process::spawn(serve.arg("--no-discovery")),
        }
    }

    /// Starts it and waits until `/health` says that it is ready.
    #[track_caller]
    pub fn start(self) -> Daemon {
        let mut process = self.spawn();
        let address = wait_for("the daemon to be ready", || {
            assert!(process.is_running(), "the daemon ended at start");
            let log = process.stderr();
            let (_, rest) = log.split_once("listening on http://")?;
            let address = rest.split([' ', '/', '\n']).next()?.parse().ok()?;
            matches!(http::get(address, "/health"), Ok((200, _))).then_some(address)
        });
        Daemon {
            process,
            address,
            builder: self,
        }
    }

    fn command(&self, subcommand: &str) -> Command {
        let mut command = Command::new(&self.hipleak);
        command.arg(subcommand);
        command.env("HIPLEAK_STATE_DIR", self.state_dir());
        command
    }
}

/// A running daemon. Dropping it kills it, and shows its log if the test failed.
#[derive(Debug)]
pub struct Daemon {
    /// Its process, to signal it or read its log.
    pub process: Process,
    /// Where it serves HTTP.
    pub address: SocketAddr,
    builder: DaemonBuilder,
}

impl Daemon {
    /// Prepares to start the binary `hipleak` with a new state folder.
    pub fn builder(hipleak: impl AsRef<Path>) -> DaemonBuilder {
        DaemonBuilder {
            hipleak: hipleak.as_ref().to_owned(),
            args: Vec::new(),
            variables: Vec::new(),
            namespace: None,
            scratch: Arc::new(cache::scratch().expect("a state folder")),
        }
    }

    /// Kills it if it still runs, and starts it again with the same options and state folder.
    #[track_caller]
    pub fn restart(&mut self) {
        self.process.kill();
        *self = self.builder.clone().start();
    }

    /// Its state folder.
    pub fn state_dir(&self) -> PathBuf {
        self.builder.state_dir()
    }

    /// All that it has logged.
    pub fn log(&self) -> String {
        self.process.stderr()
    }

    /// The body of a page. Panics unless the status is 200.
    #[track_caller]
    pub fn get(&self, path: &str) -> String {
        match http::get(self.address, path) {
            Ok((200, body)) => body,
            other => panic!("GET {path}: {other:?}"),
        }
    }

    /// The latest metrics.
    #[track_caller]
    pub fn scrape(&self) -> Metrics {
        Metrics::parse(self.get("/metrics"))
    }

    /// Metrics that were all gathered after this call began: the way to show that something did
    /// not happen.
    #[track_caller]
    pub fn scrape_fresh(&self) -> Metrics {
        let taken = |m: &Metrics| m.value("hipleak_snapshot_timestamp_seconds", &[]);
        let now = SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970");
        let next = self.wait_for("a snapshot", |m| {
            taken(m).filter(|&at| at > now.as_secs_f64())
        });
        // That one may have been under way already.
        self.wait_for("a snapshot", |m| (taken(m)? > next).then(|| m.clone()))
    }

    /// Scrapes until `condition` gives a value. A failure shows the last scrape.
    #[track_caller]
    pub fn wait_for<T>(&self, what: &str, condition: impl FnMut(&Metrics) -> Option<T>) -> T {
        self.wait_for_within(patience(), what, condition)
    }

    /// The same with another limit.
    #[track_caller]
    pub fn wait_for_within<T>(
        &self,
        limit: Duration,
        what: &str,
        mut condition: impl FnMut(&Metrics) -> Option<T>,
    ) -> T {
        let mut last = ShownOnPanic(String::new());
        wait_for_within(limit, what, || {
            let metrics = self.scrape();
            last.0.clone_from(&metrics.text);
            condition(&metrics)
        })
    }

    /// Scrapes until `condition` holds, and returns that scrape.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut(&Metrics) -> bool) -> Metrics {
        self.wait_for(what, |m| condition(m).then(|| m.clone()))
    }

    /// Scrapes until a process has exactly `count` objects outstanding, and returns that scrape.
    #[track_caller]
    pub fn wait_for_outstanding(&self, pid: u32, resource: &str, count: u64) -> Metrics {
        let what = format!("{count} outstanding {resource} in process {pid}");
        self.wait_until(&what, |m| m.outstanding(pid, resource) == Some(count))
    }

    /// Waits until the log holds `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{text:?} in the log"), || {
            self.log().contains(text)
        });
    }

    /// A command for `hipleak SUBCOMMAND` on this daemon's state folder.
    pub fn command(&self, subcommand: &str) -> Command {
        self.builder.command(subcommand)
    }

    /// The output of `hipleak status ARGS`.
    #[track_caller]
    pub fn status(&self, args: &[&str]) -> String {
        let output = command::output(self.command("status").args(args));
        output.unwrap_or_else(|error| panic!("{error:#}"))
    }

    /// The output of `hipleak report PID --format FORMAT`.
    pub fn report_as(&self, pid: u32, format: &str) -> anyhow::Result<String> {
        let args = [&pid.to_string(), "--format", format];
        command::output(self.command("report").args(args))
    }

    /// A process's report, parsed.
    pub fn report(&self, pid: u32) -> anyhow::Result<Value> {
        Ok(serde_json::from_str(&self.report_as(pid, "json")?)?)
    }
}

struct ShownOnPanic(String);

impl Drop for ShownOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the last scrape");
            for line in self.0.lines().filter(|l| !l.starts_with('#')).take(300) {
                eprintln!("{line}");
            }
        }
    }
}
