//! Processes that really die in minutes, beside some that must raise nothing, as on-call sees them.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use hipleak_testbed::{Cgroup, Daemon, Metrics, Process, Rocm, command, patience, wait_for};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use crate::support::alertmanager::Alertmanager;
use crate::support::prometheus::{Prometheus, job};
use crate::support::{FOREVER, HIPLEAK, shipped};

const MIB: u64 = 1 << 20;
const LIFE: Duration = Duration::from_mins(5);

/// A process that takes five minutes to reach a limit.
struct Doomed {
    process: Process,
    limit: &'static str,
    started: Instant,
    /// Each forecast, with the moment that it is of.
    forecasts: Vec<(Duration, Option<f64>)>,
    /// The last snapshot in which it was not yet critical, and the first in which it was.
    critical_between: (Option<f64>, Option<f64>),
    paged: Option<Duration>,
    died: Option<Duration>,
}

impl Doomed {
    fn follow(&mut self, metrics: &Metrics, alerts: &[Value]) {
        let (pid, age) = (self.process.pid().to_string(), self.started.elapsed());
        let labels = [("pid", &*pid), ("limit", self.limit)];
        self.forecasts
            .push((age, metrics.value("hipleak_exhaustion_seconds", &labels)));
        let taken_at = metrics.value("hipleak_snapshot_timestamp_seconds", &[]);
        if let (before, after @ None) = &mut self.critical_between {
            let is_critical = metrics
                .value("hipleak_exhaustion_imminent", &labels)
                .is_some();
            *(if is_critical { after } else { before }) = taken_at;
        }
        self.paged = self
            .paged
            .or(find(alerts, "HipleakExhaustionSoon", "pid", &pid).map(|_| age));
        self.died = (!self.process.is_running()).then_some(age);
    }

    fn assert_announced(&self, daemon: &Daemon, on_call: &mut Alertmanager, replay: &Value) {
        let (pid, died) = (self.process.pid().to_string(), self.died.unwrap());
        let ahead = died.saturating_sub(self.paged.expect("a page"));
        let (at, forecast) = self
            .forecasts
            .iter()
            .find(|(at, _)| *at >= died / 2)
            .unwrap();
        let (forecast, left) = (
            forecast.expect("a forecast"),
            died.saturating_sub(*at).as_secs_f64(),
        );
        println!(
            "{}: died after {died:.0?}, paged {ahead:.0?} ahead; {forecast:.0} s forecast for {left:.0} s",
            self.limit
        );
        assert!(ahead >= Duration::from_mins(1) && (forecast - left).abs() <= 0.2 * left);
        let mut replayed = replay["processes"].as_array().unwrap().iter();
        let replayed = replayed
            .find(|process| process["labels"]["pid"] == pid)
            .unwrap();
        let (before, after) = self.critical_between;
        let at = replayed["first_critical_at"].as_f64();
        assert!(
            before < at && at <= after,
            "{replayed} is not between {before:?} and {after:?}"
        );
        // The pinned memory is counted too, so its death is a leaker's.
        let names = ["HipleakDiedOfGrowth", "HipleakOOMKilledWhileLeaking"];
        wait_for("an alert that it ran out", || {
            let alerts = on_call.received();
            let alert = names
                .iter()
                .find_map(|name| find(&alerts, name, "pid", &pid))?;
            let description = alert["annotations"]["description"].as_str()?;
            description
                .contains(&format!("It ran out of {}.", self.limit))
                .then_some(())
        });
        assert_eq!(
            daemon.report(self.process.pid()).unwrap()["death"]["limit"],
            self.limit
        );
    }
}

#[test]
#[ignore = "needs root, BPF, Prometheus and Alertmanager; run cargo xtask test"]
fn deaths_in_minutes_are_paged_ahead_and_loads_and_a_bystander_raise_nothing() {
    let rocm = Rocm::selected();
    let cgroups: BTreeMap<_, _> = [
        "pinned",
        "heap",
        "descriptors",
        "loop",
        "model-load",
        "model-download",
    ]
    .map(|name| (name, Cgroup::create(&format!("{name}.service")).unwrap()))
    .into();
    let recording = rocm.dir().join("recording");
    let daemon = Daemon::builder(HIPLEAK)
        .libraries([rocm.hsa()])
        .args(["--interval", "5s"]);
    let daemon = daemon.env("HIPLEAK_RECORD", &recording).start();
    let mut on_call = Alertmanager::start();
    let _prometheus = Prometheus::start(json!({
        "rule_files": [shipped("dashboards/alerts.yml")],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [on_call.address]}]}]},
        "scrape_configs": [job("hipleak", daemon.address)],
    }));
    let start = |unit: &str, args: &[&str]| {
        let mut command = rocm.command("workload");
        let mut process = Process::spawn(cgroups[unit].holds(command.args(FOREVER).args(args)));
        process.wait_for_line("start");
        process
    };
    // These take 1 MiB a second, and the crash loop and the models 2.
    let quarter = ["-r", "4", "-b", "262144"];
    let bystander = start("heap", &["heap-leak", "-r", "1", "-b", "1600"]);
    let mut doomed = [
        ("pinned", "pinned-leak"),
        ("heap", "heap-leak"),
        ("descriptors", "descriptor-leak"),
    ]
    .map(|(unit, mode)| {
        let process = start(unit, &[&[mode][..], &quarter].concat());
        let limit = if unit == "descriptors" {
            let (current, maximum) = (Some(4 * LIFE.as_secs()), Some(4 * LIFE.as_secs()));
            prlimit(
                Pid::from_raw(process.pid().cast_signed()),
                Resource::Nofile,
                Rlimit { current, maximum },
            )
            .unwrap();
            "descriptors"
        } else {
            cgroups[unit].leave_room(LIFE.as_secs() * MIB).unwrap();
            "cgroup_memory"
        };
        Doomed {
            process,
            limit,
            started: Instant::now(),
            forecasts: Vec::new(),
            critical_between: (None, None),
            paged: None,
            died: None,
        }
    });
    let mut models = ["model-load", "model-download"].map(|mode| {
        let model = start(mode, &[mode, "-n", "720", "-r", "4", "-b", "524288", "-w"]);
        cgroups[mode].leave_room(400 * MIB).unwrap();
        model
    });
    let crash = || start("loop", &["heavy-leak", "-r", "128", "-b", "16384"]);
    let (mut crashing, mut crashes, mut loop_paged_after) = (crash(), 0, None);
    cgroups["loop"].leave_room(120 * MIB).unwrap();

    daemon.wait_for_within(LIFE + 2 * patience(), "the deaths", |metrics| {
        let alerts = on_call.received();
        for one in doomed.iter_mut().filter(|one| one.died.is_none()) {
            one.follow(metrics, &alerts);
        }
        if !crashing.is_running() {
            assert_eq!(crashing.wait().signal(), Some(libc::SIGKILL));
            (crashing, crashes) = (crash(), crashes + 1);
        }
        loop_paged_after =
            loop_paged_after
                .or(find(&alerts, "HipleakCrashLoop", "unit", "loop.service").map(|_| crashes));
        doomed.iter().all(|one| one.died.is_some()).then_some(())
    });

    let replay = backtest(&recording);
    for one in &doomed {
        one.assert_announced(&daemon, &mut on_call, &replay);
    }
    println!("the crash loop was paged after {loop_paged_after:?} of {crashes} deaths");
    assert!(loop_paged_after.is_some_and(|deaths| deaths <= 3));
    let alerts = on_call.received();
    let loops = alerts
        .iter()
        .filter(|alert| alert["labels"]["alertname"] == "HipleakCrashLoop");
    assert_eq!(loops.count(), 1);
    assert!(models.iter_mut().all(Process::is_running));
    for quiet in models.iter().chain([&bystander]) {
        let pid = quiet.pid().to_string();
        let is_own = |alert: &Value| alert["labels"]["pid"] == pid;
        assert!(!alerts.iter().any(is_own), "{alerts:#?}");
    }
}

fn backtest(recording: &Path) -> Value {
    let mut hipleak = Command::new(HIPLEAK);
    let output = command::output(hipleak.args(["backtest", "--json"]).arg(recording));
    serde_json::from_str(&output.unwrap()).unwrap()
}

fn find(alerts: &[Value], name: &str, label: &str, value: &str) -> Option<Value> {
    let is_it =
        |alert: &&Value| alert["labels"]["alertname"] == name && alert["labels"][label] == value;
    alerts.iter().find(is_it).cloned()
}
