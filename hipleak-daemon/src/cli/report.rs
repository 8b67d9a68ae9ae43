//! `hipleak report`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, bail};

use super::status::{list, print};
use crate::model::{Process, Snapshot};
use crate::output::{self, report::Format};
use crate::server::socket;
use crate::store::{self, Unusable};

/// Prints the evidence about one process, live or ended
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The process, by the id that `hipleak status` and the metrics give
    pid: u32,

    /// The form of the report
    #[arg(
        long,
        env = "HIPLEAK_FORMAT",
        value_enum,
        ignore_case = true,
        default_value_t
    )]
    format: Format,

    /// The daemon's state folder, which holds its socket and the stored reports
    #[arg(long, env = "HIPLEAK_STATE_DIR", value_name = "DIR", default_value = store::DEFAULT_DIR)]
    state_dir: PathBuf,
}

/// Finds the process's evidence, and prints it.
pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let process = find(&args.state_dir, args.pid)?;
    print(&output::report::render(&process, args.format))
}

/// The live process if the daemon has it, else the newest stored report of that pid.
fn find(dir: &Path, pid: u32) -> anyhow::Result<Process> {
    let asked = socket::fetch(dir, Some(pid)).map(|mut snapshot| snapshot.processes.pop());
    if let Ok(Some(live)) = asked {
        return Ok(live);
    }
    if let Some(stored) = newest_stored(dir, pid)? {
        return Ok(stored);
    }
    let stored = list(&store::stored_pids(dir))
        .map_or_else(String::new, |pids| format!(" Stored reports: {pids}."));
    match asked.and_then(|_| socket::fetch(dir, None)) {
        Ok(snapshot) => bail!("{}{stored}", not_traced(pid, &snapshot)),
        Err(error @ socket::Error::Denied(_)) => Err(error.into()),
        Err(error) => bail!("process {pid} has no stored report, and {error}.{stored}"),
    }
}

fn newest_stored(dir: &Path, pid: u32) -> anyhow::Result<Option<Process>> {
    let denied = || anyhow!(socket::Error::Denied(dir.to_owned()));
    let mut stored = match store::stored_reports(dir, Some(pid)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(denied()),
        outcome => outcome.with_context(|| format!("cannot read the folder {}", dir.display()))?,
    };
    let Some(mut process) = stored.reports.pop() else {
        return match stored.unusable.pop() {
            None => Ok(None),
            Some((_, Unusable::Unreadable(e))) if e.kind() == ErrorKind::PermissionDenied => {
                Err(denied())
            }
            Some((path, problem)) => bail!("{} {problem}", path.display()),
        };
    };
    if process.ended.is_none() {
        let seen = output::time(process.observed_at);
        let label = format!(
            "This is a stored report. The process was last seen at {seen}, and may have ended since."
        );
        process.notes.insert(0, label);
    }
    let skipped = stored.unusable.iter();
    process.blind_spots.extend(skipped.map(|(path, problem)| {
        format!("Another report of this pid, {}, {problem}.", path.display())
    }));
    Ok(Some(process))
}

fn not_traced(pid: u32, snapshot: &Snapshot) -> String {
    let pids: Vec<_> = snapshot.processes.iter().map(|live| live.pid).collect();
    let traced = list(&pids).unwrap_or_else(|| "none".to_owned());
    let crowded = match snapshot.daemon.unexported_processes {
        0 => String::new(),
        more => format!(" {more} more did not fit --max-processes."),
    };
    format!(
        "process {pid} is not traced and has no stored report. One is stored only for a process \
         that was growing, leaking or OOM-killed. Traced now: {traced}.{crowded}"
    )
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::model::Ending;
    use crate::output::fixtures::{self, NOW};
    use crate::server::socket::tests::with_daemon;
    use crate::store::Store;

    fn keep(dir: &Path, pid: u32, observed_at: f64, ended: bool) {
        Store::open(dir, None).keep_report(Process {
            pid,
            started_at: observed_at - 60.0,
            observed_at,
            ended: ended.then_some(Ending {
                at: observed_at,
                oom_killed: false,
            }),
            ..Process::default()
        });
    }

    fn refusal(dir: &Path, pid: u32) -> String {
        format!("{:#}", find(dir, pid).unwrap_err())
    }

    #[test]
    fn the_live_process_comes_before_a_stored_one() {
        let dir = tempfile::tempdir().unwrap();
        let dir = dir.path();
        keep(dir, 48211, 1000.0, true);
        keep(dir, 7, 1000.0, true);
        with_daemon(dir, None, || {
            assert_eq!(find(dir, 48211).unwrap(), fixtures::leaker());
            assert!(find(dir, 7).unwrap().notes.is_empty());
            let known = "Traced now: 48211, 50112, 1873. Stored reports: 7, 48211.";
            assert!(refusal(dir, 9).ends_with(known), "{}", refusal(dir, 9));
        });
    }

    #[test]
    fn without_a_daemon_the_newest_stored_report_is_labelled() {
        let dir = tempfile::tempdir().unwrap();
        keep(dir.path(), 7, NOW, false);
        keep(dir.path(), 7, 999.0, true);
        let label = &find(dir.path(), 7).unwrap().notes[0];
        assert!(label.contains("last seen at 2026-09-21 14:13:20 UTC"));
    }

    #[test]
    fn refusals_name_the_cause() {
        let dir = tempfile::tempdir().unwrap();
        let dir = dir.path();
        assert!(refusal(&dir.join("missing"), 7).contains("systemctl start hipleak"));
        fs::write(dir.join("report-7-0.json"), "{").unwrap();
        assert!(refusal(dir, 7).contains("report-7-0.json is damaged"));
        fs::write(dir.join("report-7-0.json"), r#"{"format":9}"#).unwrap();
        assert!(refusal(dir, 7).contains("upgrade hipleak"));
    }
}
