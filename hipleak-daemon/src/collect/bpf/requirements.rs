//! What the probes need from the host. Each is tried, since vendors backport and patch.

use std::io;
use std::path::Path;

use crate::collect::procfs::Host;

pub(super) const BTF: &str = "/sys/kernel/btf/vmlinux";

/// One thing that hipleak needs.
pub struct Requirement {
    /// What it is.
    pub name: &'static str,
    /// What was found, or the cause and the fix.
    pub outcome: Result<&'static str, String>,
}

/// Tries each requirement, the likeliest cause of later failures first.
pub fn check(host: &Host) -> Vec<Requirement> {
    let requirement = |name, outcome| Requirement { name, outcome };
    let mut all = vec![
        requirement("capabilities", capabilities(host)),
        requirement("lockdown", lockdown(host)),
    ];
    // Without privileges these would fail for the wrong reason.
    if all.iter().all(|requirement| requirement.outcome.is_ok()) {
        all.extend([requirement("bpf", bpf()), requirement("kernel", cookies())]);
    }
    all.extend([
        requirement("btf", btf()),
        requirement("procfs", procfs(host)),
    ]);
    all
}

fn capabilities(host: &Host) -> Result<&'static str, String> {
    match host.missing_capabilities().join(", ") {
        missing if missing.is_empty() => Ok("all that are needed"),
        missing => Err(format!(
            "hipleak lacks the capabilities {missing}; run it as root (sudo), or grant them as its systemd unit does"
        )),
    }
}

fn lockdown(host: &Host) -> Result<&'static str, String> {
    match host.lockdown().as_deref() {
        Some("confidentiality") => Err("the kernel is in lockdown (confidentiality), which forbids probes to read memory; boot with lockdown=integrity".into()),
        _ => Ok("does not forbid probes"),
    }
}

fn bpf() -> Result<&'static str, String> {
    let error = match aya::sys::is_map_supported(aya::maps::MapType::Hash) {
        Ok(true) => return Ok("the system call works"),
        Ok(false) => io::ErrorKind::Unsupported.into(),
        Err(error) => error.io_error,
    };
    Err(format!(
        "the bpf system call failed ({error}); run hipleak outside any user namespace or seccomp filter that forbids it, on a kernel built with CONFIG_BPF_SYSCALL"
    ))
}

fn cookies() -> Result<&'static str, String> {
    if aya::features().bpf_cookie() {
        return Ok("has BPF attach cookies");
    }
    let release = rustix::system::uname();
    let release = release.release().to_string_lossy();
    Err(format!(
        "Linux {release} lacks BPF attach cookies; use Linux 5.15 or later, or a vendor's kernel that has them, built with CONFIG_BPF_EVENTS"
    ))
}

/// The probes name processes by their ids in hipleak's PID namespace, so `/proc` must too.
fn procfs(host: &Host) -> Result<&'static str, String> {
    if host.has_own_pids() {
        return Ok("lists the processes");
    }
    Err("hipleak cannot find itself under --path.procfs, so it would see no process; mount the /proc of its own PID namespace there, and in a container share the host's PID namespace".into())
}

fn btf() -> Result<&'static str, String> {
    if Path::new(BTF).exists() {
        Ok("the kernel describes its types")
    } else {
        Err(format!(
            "{BTF} is missing; use a kernel built with CONFIG_DEBUG_INFO_BTF, and in a container mount /sys"
        ))
    }
}
