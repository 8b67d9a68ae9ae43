//! Boots one guest, with no network, and runs its job.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use hipleak_testbed::debian::{Dependencies, Suite, unpack};

use super::disk;
use super::job::Job;
use super::kernel::Files;
use crate::chore::{run, workspace};

/// Only ends a guest that hangs.
const TIME_LIMIT: &str = "2h";
const MACHINE: &str = "-nodefaults -display none -no-reboot -machine q35 -m 3G";
const KVM: &str = "-accel kvm -cpu host -smp 2";
/// The guest's clock counts instructions, so that a busy host sets off no timeout in it.
const EMULATION: &str = "-accel tcg -cpu Nehalem -icount";
/// All but the first line only shortens the boot.
const KERNEL_OPTIONS: &str = "rw rootwait console=ttyS0 panic=-1 systemd.unit=job.service \
    quiet mitigations=off cryptomgr.notests init_on_alloc=0 no_timer_check audit=0 \
    systemd.wants=dbus.socket systemd.mask=ldconfig.service \
    systemd.mask=systemd-journal-catalog-update.service";

/// Shows the job's output as it comes, and returns its exit status.
pub fn boot(kernel: &Files, job: &Job, name: &str) -> Result<u8> {
    let system = disk::system()?;
    let vm = workspace().join("target/vm");
    let scratch = tempfile::tempdir_in(&vm)?;
    let [tree, job_disk, status] = ["tree", "disk", "status"].map(|name| scratch.path().join(name));
    let console = vm.join(format!("console-{name}.log"));
    let with_module = |job: Job, module: &PathBuf| {
        let name = module.file_name().unwrap_or_default();
        job.share_at(module, Path::new("/opt/modules").join(name))
    };
    let modules = kernel.modules.iter();
    modules.fold(job.clone(), with_module).lay_out(&tree)?;
    disk::job(&tree, &job_disk)?;

    let mut qemu = qemu(job)?;
    if let Some(initrd) = &kernel.initrd {
        qemu.arg("-initrd").arg(initrd);
    }
    qemu.arg("-kernel").arg(&kernel.image).arg("-append");
    qemu.arg(format!(
        "root={} lockdown={} {KERNEL_OPTIONS}",
        disk::ROOT_PARTITION,
        job.lockdown
    ));
    for (id, image) in [("system", &system), ("job", &job_disk)] {
        let drive = format!(
            "id={id},if=none,format=raw,snapshot=on,file={}",
            option(image)
        );
        qemu.args([
            "-drive",
            &drive,
            "-device",
            &format!("nvme,serial={id},drive={id}"),
        ]);
    }
    // Three serial ports: the kernel's console, the job's output, and its exit status.
    qemu.arg("-serial")
        .arg(format!("file:{}", console.display()));
    qemu.args(["-serial", "stdio"]);
    qemu.arg("-serial")
        .arg(format!("file:{}", status.display()));

    let ended = run(qemu.stdin(Stdio::null()));
    let status = ended.and_then(|()| Ok(fs::read_to_string(status)?.trim().parse()?));
    status.with_context(|| {
        format!(
            "the guest did not finish its job; see {}",
            console.display()
        )
    })
}

fn qemu(job: &Job) -> Result<Command> {
    let root = unpack(Suite::Bookworm, &["qemu-system-x86"], Dependencies::All)?;
    let program = root.command("usr/bin/qemu-system-x86_64");
    let mut qemu = Command::new("nice");
    qemu.args(["timeout", "--foreground", TIME_LIMIT]);
    qemu.arg(program.get_program()).args(program.get_args());
    qemu.env(
        "QEMU_MODULE_DIR",
        root.join("usr/lib/x86_64-linux-gnu/qemu"),
    );
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(root.join(firmware));
    }
    qemu.args(MACHINE.split(' '));
    if kvm_works() {
        qemu.args(KVM.split(' '));
    } else {
        qemu.args(EMULATION.split(' '));
        qemu.arg(format!("shift={}", job.slowness));
    }
    Ok(qemu)
}

/// Without the processor's help, a `/dev/kvm` runs only kernels that were built for it.
fn kvm_works() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processor
        .split_whitespace()
        .any(|flag| ["vmx", "svm"].contains(&flag))
        && File::options()
            .read(true)
            .write(true)
            .open("/dev/kvm")
            .is_ok()
}

/// A path inside one of qemu's comma-separated options.
fn option(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}
