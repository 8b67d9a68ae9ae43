//! What the topics share.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use hipleak_daemon::model;
use hipleak_testbed::{Daemon, DaemonBuilder, Metrics, Namespace, Process, Puppet, Rocm, patience};

pub const HIPLEAK: &str = env!("CARGO_BIN_EXE_hipleak");
pub const SIGNAL: &str = "hsa_signal";
/// More iterations than any test waits for.
pub const FOREVER: [&str; 2] = ["-n", "1000000000"];

/// A daemon that counts every call, however many there are.
pub fn daemon() -> DaemonBuilder {
    Daemon::builder(HIPLEAK).args(["--overhead-budget", "off"])
}

/// One that probes this copy from the start, so that its processes are counted from birth.
pub fn daemon_on(rocm: &Rocm) -> DaemonBuilder {
    daemon().libraries(rocm.libraries())
}

/// Three minutes, in which a fast leak must be called; longer on a machine declared slow.
pub fn time_for_a_verdict() -> Duration {
    patience() * 3 / 2
}

/// A puppet that has initialised the copy's HSA.
pub fn hsa_puppet(rocm: &Rocm) -> Puppet {
    let mut puppet = Puppet::start(rocm);
    puppet.load(rocm.hsa()).tell("init");
    puppet
}

/// Starts a mode of `workload.c` that runs until it is killed, and waits for its loop to begin.
pub fn endless(spawn: impl FnOnce(&mut Command) -> Process, rocm: &Rocm, args: &[&str]) -> Process {
    let mut workload = spawn(rocm.command("workload").args(args).args(FOREVER));
    workload.wait_for_line("start");
    workload
}

/// Waits until the daemon has seen exactly the signal calls that the puppet has counted.
#[track_caller]
pub fn wait_for_totals(daemon: &Daemon, puppet: &Puppet) -> Metrics {
    let (pid, totals) = (puppet.pid(), puppet.totals());
    let what = format!("{totals:?} signals made and destroyed in process {pid}");
    daemon.wait_until(&what, |m| calls(m, pid, SIGNAL) == Some(totals))
}

/// The acquires and releases of one resource.
pub fn calls(metrics: &Metrics, pid: u32, resource: &str) -> Option<(u64, u64)> {
    let total = |name| metrics.of(name, pid, resource);
    total("hipleak_acquired_total").zip(total("hipleak_released_total"))
}

/// Waits until the daemon has found that a process maps `library`, and probes it there.
#[track_caller]
pub fn wait_until_probed(daemon: &Daemon, process: &Process, library: impl AsRef<Path>) {
    let library = library.as_ref();
    let path = library.to_str().unwrap();
    daemon.wait_until(&format!("probes on {path}"), |_| {
        let status = serde_json::from_str(&daemon.status(&["--json"]));
        let status: model::Snapshot = status.unwrap();
        let mut libraries = status.daemon.libraries.iter();
        libraries.any(|known| {
            known.path.starts_with(path) && known.status == model::LibraryStatus::Attached
        }) && has_breakpoints(process, library)
    });
}

/// Whether the code of `library` in a process differs from the file that it was mapped from.
pub fn has_breakpoints(process: &Process, library: &Path) -> bool {
    let proc = Path::new("/proc").join(process.host_pid().to_string());
    let maps = fs::read_to_string(proc.join("maps")).unwrap();
    let is_code = |line: &&str| line.contains(" r-xp ") && line.contains(library.to_str().unwrap());
    let code = maps.lines().find(is_code).expect("the library is mapped");
    let [range, _, offset, ..] = code.split(' ').collect::<Vec<_>>()[..] else {
        panic!("not a mapping: {code}");
    };
    let hex = |text| u64::from_str_radix(text, 16).unwrap();
    let (start, end) = range.split_once('-').unwrap();
    let read = |path, at| {
        let mut bytes = vec![0; usize::try_from(hex(end) - hex(start)).unwrap()];
        let length = File::open(path).unwrap().read_at(&mut bytes, at).unwrap();
        bytes.truncate(length);
        bytes
    };
    let in_file = read(proc.join("map_files").join(range), hex(offset));
    !read(proc.join("mem"), hex(start)).starts_with(&in_file)
}

/// How many libraries of a runtime have this status.
pub fn libraries(metrics: &Metrics, runtime: &str, status: &str) -> Option<u64> {
    let labels = [("runtime", runtime), ("status", status)];
    metrics.count("hipleak_libraries", &labels)
}

/// The value of `hipleak_inexact_info`'s label for a process's signals, else `exact`.
pub fn accuracy(metrics: &Metrics, pid: u32) -> &str {
    let labels = [("pid", &*pid.to_string()), ("resource", SIGNAL)];
    let inexact = metrics.select("hipleak_inexact_info", &labels);
    inexact.first().map_or("exact", |s| s.label("accuracy"))
}

/// A process's report, once there is one.
pub fn report(daemon: &Daemon, pid: u32) -> Option<model::Process> {
    Some(serde_json::from_value(daemon.report(pid).ok()?).unwrap())
}

/// Starts a puppet as process 1 of PID and mount namespaces within `namespace`, after `prepare`
/// has run there as a shell command.
pub fn nested_puppet(
    namespace: &Namespace,
    rocm: &Rocm,
    prepare: &str,
    adjust: impl FnOnce(&mut Command),
) -> Puppet {
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--mount", "--fork", "--kill-child", "sh", "-c"]);
    unshare.args([&format!("{prepare} && exec env \"$@\""), "sh"]);
    for (name, value) in rocm.environment(&[]) {
        unshare.arg(OsString::from_iter([name.as_ref(), "=".as_ref(), &*value]));
    }
    adjust(unshare.arg(rocm.program("puppet")));
    Puppet::of(namespace.spawn(&mut unshare))
}

/// The words that start one of the copy's programs through `env`, which keeps its C library from
/// whatever starts it.
pub fn through_env(rocm: &Rocm, program: &str) -> Vec<OsString> {
    let assign =
        |(name, value): (&str, OsString)| [name.into(), "=".into(), value].into_iter().collect();
    let variables = rocm.environment(&[]).into_iter().map(assign);
    let words = ["env".into()].into_iter().chain(variables);
    words.chain([rocm.program(program).into()]).collect()
}

/// `hipleak run` on this copy and no other. The command is still to be added.
pub fn run_on(rocm: &Rocm) -> Command {
    let mut run = Command::new(HIPLEAK);
    run.args(["run", "--no-discovery"]);
    for library in rocm.libraries() {
        run.arg("--library").arg(library);
    }
    run
}
