//! Jobs that bring a file system of their own.

use hipleak_testbed::wait_until;

use super::*;
use crate::support::*;

fn acrobat_on(namespace: &Namespace, folder: &Path) -> Puppet {
    let mut command = Command::new(hazards::program("acrobat"));
    Puppet::of(namespace.spawn(command.arg(folder.join(HSA))))
}

/// Like Apptainer's squashfuse, the file system never answers a request for the time of birth.
#[test]
#[ignore = "needs root and FUSE; run cargo xtask test"]
fn a_second_mount_of_an_image_does_not_pass_for_probed() {
    let (scratch, namespace) = (cache::scratch().unwrap(), Namespace::create());
    let [first, second] = ["first", "second"].map(|name| scratch.path().join(name));
    let _mounts = [&first, &second].map(|folder| FileSystem::mount(&namespace, folder));
    let daemon = daemon()
        .libraries([first.join(HSA)])
        .inside(&namespace)
        .start();

    let mut job = acrobat_on(&namespace, &second);
    wait_until_probed(&daemon, &job.process, second.join(HSA));
    wait_for_attached(&daemon, 2);
    assert_counted_exactly(&daemon, &mut job);
    assert_eq!(accuracy(&daemon.scrape_fresh(), job.pid()), "lower_bound");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn an_overlay_of_a_probed_file_is_exact_from_birth() {
    let (library, namespace) = (StandIn::new(), Namespace::create());
    let (upper, root) = (cache::scratch().unwrap(), cache::scratch().unwrap());
    let layers = format!(
        "lowerdir={}:{}",
        upper.path().display(),
        library.dir().display()
    );
    let mut mount = Command::new("mount");
    namespace.run(
        mount
            .args(["-t", "overlay", "overlay", "-o", &layers])
            .arg(root.path()),
    );
    let daemon = daemon()
        .libraries([library.path()])
        .inside(&namespace)
        .start();

    let mut job = acrobat_on(&namespace, root.path());
    assert_counted_exactly(&daemon, &mut job);
    wait_for_attached(&daemon, 2);
    assert_eq!(accuracy(&daemon.scrape_fresh(), job.pid()), "exact");
}

#[test]
#[ignore = "needs root and FUSE; run cargo xtask test"]
fn a_users_own_mount_gets_advice() {
    const NOBODY: u32 = 65534;
    let namespace = Namespace::create();
    let _mount = FileSystem::mount_for(NOBODY, &namespace, Path::new("/mnt"));
    let daemon = daemon().inside(&namespace).start();
    let library = Path::new("/mnt").join(HSA);
    let mut job = Command::new("setpriv");
    job.args(["--reuid", "--regid"].map(|option| format!("{option}={NOBODY}")));
    job.args(["--clear-groups", "env"])
        .arg(format!("LD_PRELOAD={}", library.display()));
    let _job = namespace.spawn(job.arg("cat"));
    wait_for_failure(&daemon, &library, "without --underlay");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_jobs_file_system_is_free_as_soon_as_the_job_has_ended() {
    let (library, namespace) = (StandIn::new(), Namespace::create());
    let folder = cache::scratch().unwrap();
    namespace.run(
        Command::new("mount")
            .args(["-t", "tmpfs", "none"])
            .arg(folder.path()),
    );
    namespace.run(Command::new("cp").arg(library.path()).arg(folder.path()));
    let mut daemon = daemon().inside(&namespace).start();
    let job = acrobat_on(&namespace, folder.path());
    wait_until_probed(&daemon, &job.process, folder.path().join(HSA));
    daemon.scrape_fresh();

    // However slow hipleak is to notice.
    daemon.process.signal(libc::SIGSTOP);
    drop(job);
    namespace.run(Command::new("umount").arg(folder.path()));
    daemon.process.signal(libc::SIGCONT);
    wait_until("the file to be let go", || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", daemon.process.host_pid()));
        let mut files =
            (descriptors.unwrap().flatten()).filter_map(|it| it.path().read_link().ok());
        !files.any(|file| file == Path::new("/") || file.ends_with(HSA))
    });
}
