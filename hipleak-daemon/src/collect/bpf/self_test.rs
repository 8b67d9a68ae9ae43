//! Tries the probes on a throwaway child before any real process meets them.
//!
//! On Linux 6.11 to 6.13 before their fixes, a return probe makes a system call that seccomp
//! filters do not know, and the filter kills the process. So the child runs under such a filter.
//! It also times its calls, which gives the cost of a probe on this host.

use std::arch::naked_asm;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitOptions};

use super::{Attacher, Site, Tables};
use crate::catalog;
use crate::collect::elf::Placement;
use crate::collect::procfs::Host;

const BATCHES: u32 = 5;
const CALLS_PER_BATCH: u32 = 20;
const TIMEOUT: Duration = Duration::from_secs(30);

/// What a probed call costs on this host, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// An entry probe on an instruction that the kernel emulates.
    pub emulated: u32,
    /// An entry probe on one that it single-steps.
    pub stepped: u32,
    /// What a return probe adds. `None` where they are not used.
    pub on_return: Option<u32>,
}

impl Costs {
    pub(super) fn of_call(self, emulated: bool, probes_return: bool) -> u32 {
        let entry = if emulated {
            self.emulated
        } else {
            self.stepped
        };
        entry + self.on_return.filter(|_| probes_return).unwrap_or(0)
    }
}

type Target = extern "C" fn(u64) -> u32;

// SAFETY: each of the three keeps the stack and callee-saved registers, and returns zero.
#[unsafe(naked)]
extern "C" fn emulated(_handle: u64) -> u32 {
    naked_asm!("push rbp", "pop rbp", "xor eax, eax", "ret")
}

#[unsafe(naked)]
extern "C" fn stepped(_handle: u64) -> u32 {
    naked_asm!("xor eax, eax", "ret")
}

#[unsafe(naked)]
extern "C" fn returning(_handle: u64) -> u32 {
    naked_asm!("push rbx", "pop rbx", "xor eax, eax", "ret")
}

/// Each function, and the entry point that it stands for. Only the last one's return is probed.
const TARGETS: [(Target, &str); 3] = [
    (emulated, "hsa_signal_destroy"),
    (stepped, "hsa_signal_destroy"),
    (returning, "hsa_queue_destroy"),
];

pub fn run(attacher: &Attacher, tables: &Tables, entry_only: bool) -> Result<Costs> {
    let (file, sites) = own_sites().context("cannot find hipleak's own program; mount /proc")?;
    let mut child = Child::fork().context("cannot start a child to try the probes on")?;
    let links = attacher
        .attach_for(&file, &sites, !entry_only, Some(child.pid()))
        .context("cannot attach a probe; use a kernel built with CONFIG_UPROBE_EVENTS, and allow perf_event_open")?;

    let died = "a probed child died; please report this with the output of `uname -r`";
    let (emulated, stepped) = (
        child.time_next().context(died)?,
        child.time_next().context(died)?,
    );
    let counted: u64 = tables
        .records()
        .iter()
        .filter(|record| record.pid == child.pid())
        .flat_map(|record| record.counters.values())
        .map(|counter| counter.released)
        .sum();
    let made = u64::from(2 * BATCHES * CALLS_PER_BATCH);
    ensure!(
        counted == made,
        "the probes counted {counted} of a child's {made} calls; check that --path.procfs shows hipleak's own PID namespace"
    );

    let on_return = if entry_only {
        None
    } else {
        child
            .time_next()
            .ok()
            .map(|both| both.saturating_sub(emulated))
    };
    if on_return.is_none() && !entry_only {
        log::warn!(
            "on this kernel a return probe kills a process under seccomp, so calls are counted on entry only, with no sizes or call sites; update the kernel"
        );
    }
    std::thread::spawn(move || drop(links));
    Ok(Costs {
        emulated,
        stepped,
        on_return,
    })
}

fn own_sites() -> Result<(File, Vec<Site>)> {
    let pid = std::fs::read_link("/proc/self")?
        .to_string_lossy()
        .parse()?;
    let mappings = Host::default().process(pid)?.executable_mappings()?;
    let site = |(target, symbol): (Target, &str)| {
        let address = target as usize as u64;
        let mapping = mappings
            .iter()
            .find(|mapping| (mapping.start..mapping.end).contains(&address))?;
        let offset = address - mapping.start + mapping.offset;
        let (rule, entry) = catalog::numbered().find(|(_, entry)| entry.symbol == symbol)?;
        Some(Site {
            rule,
            entry,
            placement: Placement {
                offset,
                export_offset: offset,
                emulated: false,
                own_code: None,
            },
        })
    };
    let sites = TARGETS
        .into_iter()
        .map(site)
        .collect::<Option<_>>()
        .context("its code is not mapped from a file")?;
    Ok((File::open("/proc/self/exe")?, sites))
}

struct Child {
    pid: Pid,
    socket: UnixStream,
}

impl Child {
    fn fork() -> io::Result<Self> {
        let (socket, childs_socket) = UnixStream::pair()?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        // SAFETY: the child only makes system calls and ends in `_exit`, so it needs no lock that
        // another thread might have held.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()),
            0 => {
                drop(socket);
                let failed = serve(childs_socket).is_err();
                // SAFETY: ends the child without running the parent's exit handlers.
                unsafe { libc::_exit(failed.into()) }
            }
            pid => Ok(Self {
                pid: Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidData)?,
                socket,
            }),
        }
    }

    fn pid(&self) -> u32 {
        self.pid.as_raw_pid().cast_unsigned()
    }

    /// Has the child call the next function, and returns the nanoseconds per call.
    fn time_next(&mut self) -> io::Result<u32> {
        let mut answer = [0; 4];
        self.socket.write_all(&[1])?;
        self.socket.read_exact(&mut answer)?;
        Ok(u32::from_ne_bytes(answer))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}

/// What the child does.
fn serve(mut socket: UnixStream) -> io::Result<()> {
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    forbid_new_system_calls()?;
    for (target, _) in TARGETS {
        socket.read_exact(&mut [0])?;
        let batch = |_| {
            let start = Instant::now();
            for _ in 0..CALLS_PER_BATCH {
                std::hint::black_box(target)(1);
            }
            start.elapsed() / CALLS_PER_BATCH
        };
        let fastest = (0..BATCHES).map(batch).min().unwrap_or_default();
        socket.write_all(
            &u32::try_from(fastest.as_nanos())
                .unwrap_or(u32::MAX)
                .to_ne_bytes(),
        )?;
    }
    Ok(())
}

/// Stands for the allow-lists of Docker and systemd, which predate `uretprobe` (call 335).
fn forbid_new_system_calls() -> io::Result<()> {
    const LOAD_NUMBER: u16 = 0x20;
    const JUMP_IF_AT_LEAST: u16 = 0x35;
    const RETURN: u16 = 0x06;
    let step = |code, k, jf| libc::sock_filter { code, jt: 0, jf, k };
    let mut steps = [
        step(LOAD_NUMBER, 0, 0),
        step(JUMP_IF_AT_LEAST, 335, 1),
        step(RETURN, libc::SECCOMP_RET_KILL_PROCESS, 0),
        step(RETURN, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog {
        len: 4,
        filter: steps.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel copies the filter, whose steps outlive the call.
    if unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER,
            &raw const filter,
        )
    } == 0
    {
        return Ok(());
    }
    match io::Error::last_os_error() {
        // A kernel without seccomp has no filter that could kill anything.
        error if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        error => Err(error),
    }
}
