//! A state folder that is full or damaged costs a warning, and never the monitoring.

use std::io::ErrorKind;

use super::*;
use crate::support::*;

const REPORT: &str = include_str!("../../../src/store/fixtures/report-48211-1789991000.json");

fn failures(daemon: &Daemon) -> u64 {
    let metrics = daemon.scrape();
    metrics.count("hipleak_store_failures_total", &[]).unwrap()
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_full_disk_spoils_no_stored_report_and_writing_resumes() {
    let (library, namespace) = (StandIn::new(), Namespace::create());
    let builder = daemon().libraries([library.path()]).inside(&namespace);
    let mut acrobat = library.acrobat_inside(&namespace);
    fs::create_dir(builder.state_dir()).unwrap();
    let disk = ["-t", "tmpfs", "-o", "size=256k,mode=700", "none"];
    namespace.run(Command::new("mount").args(disk).arg(builder.state_dir()));
    let root = format!("/proc/{}/root", acrobat.process.host_pid());
    let state = PathBuf::from(format!("{root}{}", builder.state_dir().display()));

    // Its process has ended since, which the daemon will want to write down.
    let mut alive: serde_json::Value = serde_json::from_str(REPORT).unwrap();
    alive["content"]["ended"].take();
    let (report, alive) = (
        state.join("report-48211-1789991000.json"),
        alive.to_string(),
    );
    fs::write(&report, &alive).unwrap();
    let filled = fs::write(state.join("ballast"), vec![0; 1 << 20]);
    assert_eq!(filled.unwrap_err().kind(), ErrorKind::StorageFull);

    let mut daemon = builder.start();
    daemon.wait_for_log("free some space");
    assert_counted_exactly(&daemon, &mut acrobat);
    assert!(failures(&daemon) > 0);
    assert_eq!(fs::read_to_string(&report).unwrap(), alive);

    fs::remove_file(state.join("ballast")).unwrap();
    daemon.process.signal(libc::SIGTERM);
    assert!(daemon.process.wait().success());
    assert!(state.join("history.json").exists());
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn damaged_files_are_counted_and_the_sound_one_beside_them_is_kept() {
    let library = StandIn::new();
    let builder = daemon().libraries([library.path()]);
    let state = builder.state_dir();
    let damaged = [
        ("history.json", &REPORT[..100]),
        ("report-1-1.json", ""),
        ("report-2-1.json", &REPORT[..REPORT.len() / 2]),
        ("report-3-1.json", &"\0".repeat(4096)),
        ("report-4-1.json", &"[".repeat(100_000)),
        ("report-5-1.json", r#"{"format":1,"content":7}"#),
        ("report-6-1.json", r#"{"format":99,"content":7}"#),
    ];
    fs::create_dir_all(state.join("report-7-1.json")).unwrap();
    fs::write(state.join("report-48211-1789991000.json"), REPORT).unwrap();
    for (name, content) in damaged {
        fs::write(state.join(name), content).unwrap();
    }

    let daemon = builder.start();
    daemon.wait_for_log(state.to_str().unwrap());
    assert_counted_exactly(&daemon, &mut library.acrobat());
    assert_eq!(failures(&daemon), damaged.len() as u64 + 1);
    assert_eq!(report(&daemon, 48211).unwrap().pid, 48211);
}
