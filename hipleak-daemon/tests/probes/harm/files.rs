//! Library files that are damaged, that hang, or that change under their probes.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::FileExt;

use hipleak_testbed::wait_until;

use super::*;
use crate::support::*;

fn map(acrobat: &mut Puppet, path: &Path) {
    acrobat.tell(&format!("map {}", path.display()));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn damaged_libraries_are_skipped_with_a_reason_and_the_rest_is_counted() {
    const SECTION_SIZE: usize = 64;
    let (library, namespace) = (StandIn::new(), Namespace::create());
    let sound = fs::read(library.path()).unwrap();
    let mut huge = sound.clone();
    let sections = usize::from_le_bytes(*sound[0x28..].first_chunk().unwrap());
    for section in huge[sections..].chunks_exact_mut(SECTION_SIZE) {
        section[32..40].copy_from_slice(&(24_u64 << 30).to_le_bytes());
    }
    let mut foreign = sound.clone();
    foreign[18] = 183;

    let daemon = daemon()
        .libraries([library.path()])
        .inside(&namespace)
        .start();
    let mut acrobat = library.acrobat_inside(&namespace);
    for (name, content, length, reason) in [
        ("empty", &[][..], 0, "shorter than its headers say"),
        (
            "truncated",
            &sound[..5000],
            5000,
            "shorter than its headers say",
        ),
        ("text", b"Not found\n", 5000, "not an ELF file"),
        (
            "foreign",
            &foreign,
            sound.len() as u64,
            "not built for x86-64",
        ),
        ("huge", &huge, 1 << 40, "past hipleak's limit"),
    ] {
        let path = library.dir().join(format!("{HSA}.{name}"));
        let mut file = File::create(&path).unwrap();
        file.write_all(content).unwrap();
        file.set_len(length).unwrap();
        map(&mut acrobat, &path);
        wait_for_failure(&daemon, &path, reason);
    }
    assert_counted_exactly(&daemon, &mut acrobat);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_library_that_could_not_be_read_is_tried_again() {
    let (library, namespace) = (StandIn::new(), Namespace::create());
    let daemon = daemon().inside(&namespace).start();
    let mut acrobat = library.acrobat_inside(&namespace);
    let (path, sound) = (library.dir().join(format!("{HSA}.copying")), rebuilt());
    fs::write(&path, &sound[..5000]).unwrap();
    map(&mut acrobat, &path);
    wait_for_failure(&daemon, &path, "shorter than its headers say");

    let file = OpenOptions::new().write(true).open(&path).unwrap();
    file.write_all_at(&sound, 0).unwrap();
    drop(file);
    wait_for_attached(&daemon, 2);
}

#[test]
#[ignore = "needs root and FUSE; run cargo xtask test"]
fn a_file_system_that_hangs_holds_up_neither_the_start_nor_the_rest_nor_the_end() {
    let (library, namespace) = (StandIn::new(), Namespace::create());
    // It is one of the system's library folders, too.
    let folder = library.dir().join("usr/lib");
    let mut system = FileSystem::mount(&namespace, &folder);
    let mut acrobat = library.acrobat_inside(&namespace);
    map(&mut acrobat, &folder.join(HSA));
    system.freeze_or_thaw();

    let daemon = daemon().args(["--path.rootfs"]).args([library.dir()]);
    let mut daemon = daemon.inside(&namespace).start();
    daemon.wait_for_log("a folder of the system's libraries does not answer");
    wait_for_failure(&daemon, &folder.join(HSA), "does not answer");
    wait_for_attached(&daemon, 1);
    assert_counted_exactly(&daemon, &mut acrobat);

    system.freeze_or_thaw();
    wait_for_attached(&daemon, 2);

    system.freeze_or_thaw();
    daemon.process.signal(libc::SIGTERM);
    assert!(daemon.process.wait().success());
    assert!(!has_breakpoints(&acrobat.process, &library.path()));
}

#[test]
#[ignore = "needs root and FUSE; run cargo xtask test"]
fn a_given_library_that_hangs_is_an_error_and_no_endless_start() {
    let (folder, namespace) = (cache::scratch().unwrap(), Namespace::create());
    let mut system = FileSystem::mount(&namespace, folder.path());
    system.freeze_or_thaw();
    let daemon = daemon().libraries([folder.path().join(HSA)]);
    let mut daemon = daemon.inside(&namespace).spawn();
    assert_eq!(daemon.wait().code(), Some(1));
    assert!(
        daemon
            .stderr()
            .contains("--library: its file system does not answer")
    );
}

fn rebuilt() -> Vec<u8> {
    fs::read(hazards::program("stand-in-rebuilt")).unwrap()
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn the_probes_are_off_before_a_library_can_be_rewritten_and_return_after() {
    let library = StandIn::new();
    let daemon = daemon().libraries([library.path()]).start();
    assert_counted_exactly(&daemon, &mut library.acrobat());
    wait_until("a lease", || {
        let leases = fs::read_to_string("/proc/locks").unwrap();
        let holder = format!("ACTIVE    READ {} ", daemon.process.host_pid());
        leases.contains(&holder)
    });

    // As `cp` does it. The very next process would meet the old probes.
    let mut file = File::create(library.path()).unwrap();
    file.write_all(&rebuilt()).unwrap();
    let mut early = library.acrobat();
    assert!(!has_breakpoints(
        &early.tell("create 1").process,
        &library.path()
    ));
    wait_for_failure(&daemon, &library.path(), "rewritten in place");

    drop(file);
    wait_for_attached(&daemon, 1);
    assert_counted_exactly(&daemon, &mut library.acrobat());
    let metrics = daemon.scrape_fresh();
    let late = metrics.count("hipleak_process_late", &[("pid", &early.pid().to_string())]);
    assert_eq!(late, Some(1));
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn without_a_lease_the_probes_still_follow_a_rewritten_library() {
    let library = StandIn::new();
    // No lease is granted on a file that is open for writing.
    let file = OpenOptions::new().write(true).open(library.path()).unwrap();
    let daemon = daemon().libraries([library.path()]).start();
    assert_counted_exactly(&daemon, &mut library.acrobat());

    file.write_all_at(&rebuilt(), 0).unwrap();
    wait_until("the new content to be probed", || {
        daemon.log().matches("probing hsa").count() == 2
    });
    assert_counted_exactly(&daemon, &mut library.acrobat());
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_level_is_not_exact_once_its_probes_were_off() {
    let library = StandIn::new();
    let daemon = daemon().libraries([library.path()]).start();
    let mut acrobat = library.acrobat();
    assert_counted_exactly(&daemon, &mut acrobat);
    let pid = acrobat.pid();

    let writer = OpenOptions::new().write(true).open(library.path()).unwrap();
    acrobat.tell("destroy 70");
    daemon.wait_until("the pause", |metrics| accuracy(metrics, pid) == "estimated");
    drop(writer);
    let after = daemon.wait_until("its end", |metrics| {
        metrics.of("hipleak_throttled", pid, SIGNAL) == Some(0)
    });
    // 70 is no lower bound, either.
    assert_eq!(
        (after.outstanding(pid, SIGNAL), accuracy(&after, pid)),
        (Some(70), "estimated")
    );
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_given_library_is_followed_through_an_upgrade_and_missed_while_it_is_gone() {
    let library = StandIn::new();
    let daemon = daemon().libraries([library.path()]).start();
    let mut old = library.acrobat();
    assert_counted_exactly(&daemon, &mut old);

    let new = library.dir().join("new");
    fs::write(&new, rebuilt()).unwrap();
    fs::rename(&new, library.path()).unwrap();
    wait_until("the new file to be probed", || {
        daemon.log().matches("probing hsa").count() == 2
    });
    assert_counted_exactly(&daemon, &mut library.acrobat());
    assert_counted_exactly(&daemon, &mut old);

    drop(old);
    fs::remove_file(library.path()).unwrap();
    wait_for_failure(&daemon, &library.path(), "No such file");
    wait_for_attached(&daemon, 0);
    // Some packages move a link instead.
    fs::write(library.dir().join(format!("{HSA}.2")), rebuilt()).unwrap();
    std::os::unix::fs::symlink(format!("{HSA}.2"), library.path()).unwrap();
    wait_for_attached(&daemon, 1);
    assert_counted_exactly(&daemon, &mut library.acrobat());
}
