//! The guest's two disks: Debian 12, built once, and the job, built for each boot.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use hipleak_testbed::cache;
use hipleak_testbed::debian::{Dependencies, Suite, mirror, unpack};

use crate::chore::{as_root, output, run};
use crate::release::put;

const PACKAGES: &str = "systemd-sysv,dbus,kmod,procps,bpftool,curl,jq,rpm,podman,crun,\
    iproute2,openssl,containerd,prometheus,prometheus-alertmanager,slurmctld,slurmd,slurm-client";
const JOB_UNIT: &str = include_str!("guest/job.service");

/// Disks are numbered in any order, so the kernel finds its root by a partition's id.
pub const ROOT_PARTITION: &str = "PARTUUID=00000001-01";
const SECTOR: u32 = 512;
const FIRST_SECTOR: u32 = 2048;
/// 8 GiB, of which only what is written takes space.
const SECTORS: u32 = 1 << 24;

/// The image of a Debian system that runs the job's disk at boot. Building it takes root.
pub fn system() -> Result<PathBuf> {
    let dir = cache::provide("guest", (PACKAGES, JOB_UNIT), |dir| {
        eprintln!("Installing the guest's Debian system, as root");
        let (tree, unit) = (dir.join("tree"), dir.join("job.service"));
        put(&unit, JOB_UNIT)?;
        let built = install_debian(&tree, &unit).and_then(|()| {
            let mke2fs = make_file_system(&tree, &dir.join("disk"), "system")?;
            run(as_root(mke2fs.get_program(), &[])?.args(mke2fs.get_args()))
        });
        run(as_root("rm", &[])?
            .args(["-rf", "--one-file-system"])
            .arg(&tree))?;
        built
    })?;
    Ok(dir.join("disk"))
}

/// Writes the image of the job's disk.
pub fn job(tree: &Path, image: &Path) -> Result<()> {
    output(&mut make_file_system(tree, image, "job")?).map(drop)
}

fn install_debian(tree: &Path, unit: &Path) -> Result<()> {
    let tool = unpack(Suite::Bookworm, &["mmdebstrap"], Dependencies::None)?;
    let mut install = as_root(tool.join("usr/bin/mmdebstrap"), &[])?;
    install.args(["--variant=apt", "--include", PACKAGES, "bookworm"]);
    run(install.arg(tree).arg(mirror()?))?;
    run(as_root("cp", &[])?
        .arg(unit)
        .arg(tree.join("etc/systemd/system")))?;
    for change in [["enable", "job.service"], ["mask", "getty.target"]] {
        output(
            as_root("chroot", &[])?
                .arg(tree)
                .arg("systemctl")
                .args(change),
        )?;
    }
    Ok(())
}

/// Creates `image` with one partition, and returns the command that copies `tree` into that.
fn make_file_system(tree: &Path, image: &Path, label: &str) -> Result<Command> {
    let disk = File::create(image)?;
    disk.set_len(u64::from(FIRST_SECTOR + SECTORS) * u64::from(SECTOR))?;
    // A master boot record: the disk's id, the partition's type and extent, and the signature.
    disk.write_all_at(&[u8::from(label == "system")], 440)?;
    disk.write_all_at(&[0x83], 450)?;
    disk.write_all_at(&FIRST_SECTOR.to_le_bytes(), 454)?;
    disk.write_all_at(&SECTORS.to_le_bytes(), 458)?;
    disk.write_all_at(&[0x55, 0xaa], 510)?;

    let tools = unpack(Suite::Bookworm, &["e2fsprogs"], Dependencies::All)?;
    let options = format!(
        "offset={},assume_storage_prezeroed=1",
        FIRST_SECTOR * SECTOR
    );
    let mut mke2fs = tools.command("sbin/mke2fs");
    mke2fs.args([
        "-q",
        "-t",
        "ext4",
        "-O",
        "^has_journal",
        "-L",
        label,
        "-E",
        &options,
    ]);
    mke2fs
        .arg("-d")
        .arg(tree)
        .arg(image)
        .arg(format!("{SECTORS}s"));
    Ok(mke2fs)
}
