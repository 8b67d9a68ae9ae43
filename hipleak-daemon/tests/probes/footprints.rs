//! What the calls cannot show. The driver's figures, swap and faults come from a fixture tree.

mod nvidia;

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Instant;

use hipleak_daemon::model::{self, Fault, Layer, Limit, State};
use hipleak_testbed::{Daemon, Process, Puppet, Rocm, wait_for, wait_for_within};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A `/proc`, a `/sys` and a kernel log, in which whatever no test has written is the real thing.
struct Tree(PathBuf);

impl Tree {
    fn new(rocm: &Rocm) -> Self {
        let tree = Self(rocm.dir().join("tree"));
        for name in ["self", "stat", "sys", "meminfo"] {
            tree.link(&format!("proc/{name}"), Path::new("/proc").join(name));
        }
        tree.write("sys/module/amdgpu/refcnt", "1\n");
        tree.write("kmsg", "");
        tree
    }

    fn daemon(&self, rocm: &Rocm) -> Daemon {
        let paths = [("procfs", "proc"), ("sysfs", "sys"), ("kmsg", "kmsg")];
        let paths =
            paths.map(|(option, path)| format!("--path.{option}={}", self.0.join(path).display()));
        daemon()
            .libraries([rocm.hsa()])
            .args(paths)
            .args(["--interval", "1s"])
            .start()
    }

    /// A real process that holds one signal, and is in no cgroup.
    fn process(&self, rocm: &Rocm) -> Puppet {
        let mut puppet = Puppet::start(rocm);
        let pid = puppet.pid();
        for name in [
            "stat",
            "status",
            "limits",
            "maps",
            "map_files",
            "root",
            "task",
        ] {
            self.link(&format!("proc/{pid}/{name}"), format!("/proc/{pid}/{name}"));
        }
        puppet.load(rocm.hsa()).tell("init").tell("create 1");
        puppet
    }

    fn place(&self, path: &str) -> PathBuf {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn link(&self, path: &str, target: impl AsRef<Path>) {
        symlink(target, self.place(path)).unwrap();
    }

    /// Replaces a file at one stroke, and never writes through a link.
    fn write(&self, path: &str, text: &str) {
        fs::write(self.place("draft"), text).unwrap();
        fs::rename(self.place("draft"), self.place(path)).unwrap();
    }

    /// One of the sysfs files of a render node.
    fn gpu(&self, minor: u32, file: &str, value: u64) {
        self.write(
            &format!("sys/class/drm/renderD{minor}/device/{file}"),
            &format!("{value}\n"),
        );
    }

    /// What the driver holds for a process, shown by two descriptors of one client.
    fn hold(&self, pid: u32, minor: u32, vram: u64, gtt: u64) {
        let (vram_kib, gtt_kib) = (vram >> 10, gtt >> 10);
        let fdinfo = format!(
            "pos:\t0\nflags:\t02100002\ndrm-driver:\tamdgpu\ndrm-client-id:\t{pid}\n\
             drm-pdev:\t0000:65:00.0\ndrm-memory-vram:\t{vram_kib} KiB\ndrm-memory-gtt: \t{gtt_kib} KiB\n"
        );
        for fd in [5, 6] {
            self.write(&format!("proc/{pid}/fdinfo/{fd}"), &fdinfo);
            let link = format!("proc/{pid}/fd/{fd}");
            if !self.0.join(&link).is_symlink() {
                self.link(&link, format!("/dev/dri/renderD{minor}"));
            }
        }
        self.gpu(minor, "mem_info_vram_used", vram);
        self.gpu(minor, "mem_info_gtt_used", gtt);
    }

    fn free_memory(&self, ram: u64, swap: u64) {
        let (ram, swap) = (ram >> 10, swap >> 10);
        self.write(
            "proc/meminfo",
            &format!("MemAvailable:   {ram} kB\nSwapFree:       {swap} kB\n"),
        );
    }

    fn log(&self, text: &str) {
        let mut log = OpenOptions::new()
            .append(true)
            .open(self.0.join("kmsg"))
            .unwrap();
        let record =
            format!("3,901,5140900,-;amdgpu 0000:65:00.0: amdgpu: {text}\n SUBSYSTEM=pci\n");
        log.write_all(record.as_bytes()).unwrap();
    }
}

/// Keeps calling `grow` until `limit` has a forecast within a fifth of what `rate` implies. Returns
/// the report, which must blame no GPU object, and the forecast's headroom.
#[track_caller]
fn forecast(
    daemon: &Daemon,
    pid: u32,
    limit: Limit,
    rate: u64,
    grow: impl Fn(),
) -> (model::Process, u64) {
    let labels = [("pid", &*pid.to_string()), ("limit", limit.name())];
    let (report, headroom) = wait_for_within(time_for_a_verdict(), limit.name(), || {
        grow();
        daemon
            .scrape()
            .value("hipleak_exhaustion_seconds", &labels)?;
        let report = report(daemon, pid)?;
        let found = *report.forecasts.iter().find(|found| found.limit == limit)?;
        let error = found.seconds * rate as f64 / found.headroom as f64 - 1.0;
        (error.abs() < 0.2).then_some((report, found.headroom))
    });
    assert_eq!(report.state, State::Stable);
    (report, headroom)
}

#[track_caller]
fn assert_diagnosis(report: &model::Process, layer: Layer, words: &str) {
    let found = report.diagnosis.as_ref().unwrap();
    assert!(
        found.layer == layer && found.reason.to_string().contains(words),
        "{found:?}"
    );
}

/// A figure that rises by so many MiB a second from now on.
fn rising(rate: u32) -> impl Fn() -> u64 {
    let start = Instant::now();
    move || (start.elapsed() * rate).as_secs() * MIB
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn pages_that_the_driver_keeps_are_forecast_against_the_card_and_on_an_apu_against_the_host() {
    let (rocm, card, apu) = (Rocm::selected(), 128, 129);
    let tree = Tree::new(&rocm);
    tree.gpu(card, "mem_info_vram_total", 16 * GIB);
    tree.gpu(card, "mem_info_gtt_total", 64 * GIB);
    tree.write("sys/class/drm/renderD128/device/board_info", "type : cem\n");
    tree.gpu(apu, "mem_info_vram_total", GIB / 2);
    tree.gpu(apu, "mem_info_gtt_total", 1024 * GIB);
    tree.free_memory(8 * GIB, 0);
    let daemon = tree.daemon(&rocm);
    let [on_card, on_apu] = [(); 2].map(|()| tree.process(&rocm));
    let held = rising(40);
    let grow = || {
        tree.hold(on_card.pid(), card, GIB + held(), 2 * MIB);
        tree.hold(on_apu.pid(), apu, 5 * MIB, held());
    };

    let (report, _) = forecast(&daemon, on_card.pid(), Limit::Vram, 40 * MIB, grow);
    assert_diagnosis(&report, Layer::BelowRuntime, "VRAM grows");
    assert_eq!(report.forecasts.len(), 1);

    let (report, headroom) = forecast(&daemon, on_apu.pid(), Limit::HostMemory, 40 * MIB, grow);
    assert_eq!(headroom, 8 * GIB);
    assert_diagnosis(&report, Layer::BelowRuntime, "GTT grows");

    let labels = [("pid", &*on_card.pid().to_string()), ("domain", "gtt")];
    let gtt = daemon
        .scrape()
        .count("hipleak_process_driver_memory_bytes", &labels);
    assert_eq!(gtt, Some(2 * MIB), "each client counts once");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn growth_that_is_swapped_out_is_still_forecast() {
    let rocm = Rocm::selected();
    let tree = Tree::new(&rocm);
    tree.free_memory(GIB, 3 * GIB);
    let (daemon, swapped) = (tree.daemon(&rocm), rising(20));
    let process = tree.process(&rocm);
    let pid = process.pid();
    let (report, headroom) = forecast(&daemon, pid, Limit::HostMemory, 20 * MIB, || {
        let status = format!("RssAnon:\t  900000 kB\nVmSwap:\t{:8} kB\n", swapped() >> 10);
        tree.write(&format!("proc/{pid}/status"), &status);
    });
    assert_eq!(headroom, 4 * GIB);
    assert_diagnosis(&report, Layer::Heap, "no GPU leak");
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn faults_are_counted_and_stay_in_the_report_of_the_process_that_died_of_them() {
    let rocm = Rocm::selected();
    let tree = Tree::new(&rocm);
    let daemon = tree.daemon(&rocm);
    let [mut victim, bystander] = [(); 2].map(|()| tree.process(&rocm));
    let pid = victim.pid();
    daemon.wait_for_outstanding(pid, SIGNAL, 1);
    daemon.wait_for_outstanding(bystander.pid(), SIGNAL, 1);

    let named = format!(
        " Process puppet pid {pid} thread worker 0 pid {}",
        bystander.pid()
    );
    tree.log("[gfxhub] page fault (src_id:0 ring:88 vmid:8 pasid:32787)");
    tree.log(&named);
    tree.log("ring comp_1.0.1 timeout, signaled seq=45, emitted seq=47");
    tree.log(&named);
    tree.log("GPU reset begin!");
    tree.log("socket: 0, die: 1, 3 new uncorrectable hardware errors detected in umc block");
    victim.process.kill();

    let totals = [
        ("page_fault", 1),
        ("ring_timeout", 1),
        ("reset", 1),
        ("uncorrectable_ecc", 3),
    ];
    daemon.wait_until("the faults to be counted", |metrics| {
        let count = |kind| metrics.count("hipleak_gpu_faults_total", &[("kind", kind)]);
        totals
            .iter()
            .all(|&(kind, total)| count(kind) == Some(total))
    });
    let last = wait_for("the last report", || {
        report(&daemon, pid).filter(|r| r.ended.is_some())
    });
    assert_eq!(
        last.faults,
        [(Fault::PageFault, 1), (Fault::RingTimeout, 1)].into()
    );
    assert!(
        daemon
            .report_as(pid, "markdown")
            .unwrap()
            .contains("GPU faults")
    );
    assert!(report(&daemon, bystander.pid()).unwrap().faults.is_empty());
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn descriptors_and_mappings_are_forecast_and_heap_is_no_gpu_leak() {
    let rocm = Rocm::selected();
    let daemon = daemon()
        .libraries([rocm.hsa()])
        .args(["--interval", "1s"])
        .start();
    let start = |mode, rate: u64| endless(Process::spawn, &rocm, &[mode, "-r", &rate.to_string()]);
    let most_mappings = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let mapping_rate = most_mappings.trim().parse::<u64>().unwrap() / 500;
    let (descriptors, mappings) = (
        start("descriptor-leak", 3),
        start("mapping-leak", mapping_rate),
    );
    let heap = start("heap-leak", 100);
    let limit = Rlimit {
        current: Some(1000),
        maximum: Some(1000),
    };
    prlimit(
        Pid::from_raw(descriptors.pid().cast_signed()),
        Resource::Nofile,
        limit,
    )
    .unwrap();

    let (found, headroom) = forecast(&daemon, descriptors.pid(), Limit::Descriptors, 3, || ());
    // The forecast may be a few readings older than the figure.
    let limit = found.footprint.descriptors.as_ref().unwrap().value + headroom;
    assert!((1000..=1020).contains(&limit), "{limit}");
    assert_diagnosis(&found, Layer::Application, "opens more files");

    let (found, _) = forecast(
        &daemon,
        mappings.pid(),
        Limit::Mappings,
        mapping_rate,
        || (),
    );
    // Nothing says whose anonymous mappings are.
    assert_ne!(
        found.diagnosis.map(|it| it.layer),
        Some(Layer::BelowRuntime)
    );

    let found = wait_for("a diagnosis", || {
        report(&daemon, heap.pid()).filter(|r| r.diagnosis.is_some())
    });
    assert_diagnosis(&found, Layer::Heap, "no GPU leak");
    assert_eq!(found.state, State::Stable);
}
