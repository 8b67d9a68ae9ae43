//! A PID and mount namespace, in which discovery finds a test's processes and no others.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::ptr::null;
use std::sync::Arc;

use super::process::{Process, check};

/// New PID and mount namespaces with their own `/proc`. They need root.
///
/// When the last clone and the last [`Process`] in them are dropped, whatever still runs there is
/// killed, and whatever was mounted there is gone.
#[derive(Clone, Debug)]
pub struct Namespace {
    init: Arc<Process>,
}

impl Namespace {
    /// Creates the namespaces. Panics if it cannot.
    #[track_caller]
    pub fn create() -> Self {
        // The first process only has to stay, which `cat` does while its input is open.
        let mut init = Command::new("cat");
        // SAFETY: the closure makes only system calls, with constant strings.
        unsafe {
            init.pre_exec(|| {
                libc::signal(libc::SIGCHLD, libc::SIG_IGN); // Orphans are reaped at once.
                check(libc::unshare(libc::CLONE_NEWNS))?;
                let private = libc::MS_REC | libc::MS_PRIVATE;
                check(libc::mount(null(), c"/".as_ptr(), null(), private, null()))?;
                let proc = c"proc".as_ptr();
                check(libc::mount(proc, c"/proc".as_ptr(), proc, 0, null()))
            });
        }
        let init = Process::spawn_with(&mut init, |init| {
            // SAFETY: no memory is involved.
            spawn_after(init, || check(unsafe { libc::unshare(libc::CLONE_NEWPID) }))
        });
        Self {
            init: Arc::new(init),
        }
    }

    /// Starts `command` in there. Unless it names a working folder, that is `/`.
    #[track_caller]
    pub fn spawn(&self, command: &mut Command) -> Process {
        let open = |kind| {
            File::open(format!("/proc/{}/ns/{kind}", self.init.host_pid()))
                .expect("the namespace's first process lives")
        };
        let (pids, mounts) = (open("pid"), open("mnt"));
        // Entering a mount namespace resets the working folder.
        let folder = command.get_current_dir().unwrap_or(Path::new("/"));
        let folder = CString::new(folder.as_os_str().as_encoded_bytes()).expect("a path");
        // SAFETY: the closure makes only system calls, with a string that it owns.
        unsafe {
            command.pre_exec(move || {
                enter(&mounts)?;
                check(libc::chdir(folder.as_ptr()))
            });
        }
        let process = Process::spawn_with(command, |command| spawn_after(command, || enter(&pids)));
        let status = fs::read_to_string(format!("/proc/{}/status", process.host_pid()));
        let status = status.expect("an unreaped child has a status");
        let ids = status.lines().find(|line| line.starts_with("NSpid:"));
        let pid = ids.and_then(|ids| ids.rsplit('\t').next()?.parse().ok());
        process.joined(self.clone(), pid.expect("the kernel lists NSpid"))
    }

    /// Runs `command` in there to its end and returns its output. Panics if it fails.
    #[track_caller]
    pub fn run(&self, command: &mut Command) -> String {
        let mut process = self.spawn(command);
        assert!(process.wait().success(), "a command failed");
        process.stdout()
    }
}

fn enter(namespace: &File) -> io::Result<()> {
    // SAFETY: no memory is involved.
    check(unsafe { libc::setns(namespace.as_raw_fd(), 0) })
}

/// A thread chooses the PID namespace of its children; `choose` holds for this one child.
fn spawn_after(
    command: &mut Command,
    choose: impl FnOnce() -> io::Result<()>,
) -> io::Result<Child> {
    let own = File::open("/proc/self/ns/pid")?;
    choose()?;
    let child = command.spawn();
    enter(&own)?;
    child
}
