//! The memory that amdgpu holds for a process, which neither RSS nor a cgroup shows.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::{Host, ProcessDir, read};

/// Runtimes open their GPUs early, and a process that leaks descriptors must not stall hipleak.
const MAX_DESCRIPTORS: usize = 1 << 14;

/// A process's memory in the driver, over all GPUs, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DriverMemory {
    /// Video memory.
    pub vram: u64,
    /// Host memory that the driver holds for the GPUs.
    pub gtt: u64,
    /// How far `vram` can grow until one GPU is full, if it grows on each as it is spread now.
    pub vram_headroom: Option<u64>,
    /// The same for `gtt`. On an APU this is never more than the host's available RAM.
    pub gtt_headroom: Option<u64>,
    /// Whether it holds memory on an APU, where host and GPU share one pool.
    pub apu: bool,
}

/// One open of an amdgpu device. Duplicated and inherited descriptors repeat it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Client<'a> {
    /// The device's PCI address and the client's id.
    pub identity: (&'a [u8], &'a [u8]),
    /// Resident video memory, in bytes.
    pub vram: u64,
    /// Resident host memory, in bytes.
    pub gtt: u64,
}

/// Parses `/proc/PID/fdinfo/N`, if that is an amdgpu client.
pub fn parse_client(fdinfo: &[u8]) -> Option<Client<'_>> {
    let field = |key| read::field(fdinfo, key);
    // Each of these is another name for the same figure; Linux 5.14 to 5.18 have the last.
    let resident = |domain: &str| {
        (read::size(fdinfo, &format!("drm-resident-{domain}:")))
            .or_else(|| read::size(fdinfo, &format!("drm-memory-{domain}:")))
            .or_else(|| read::size(fdinfo, &format!("{domain} mem:")))
    };
    if field("drm-driver:").is_some_and(|driver| driver != b"amdgpu") {
        return None;
    }
    Some(Client {
        identity: (
            field("drm-pdev:").or(field("pdev:")).unwrap_or_default(),
            field("drm-client-id:").or(field("pasid:"))?,
        ),
        vram: resident("vram").unwrap_or(0),
        gtt: resident("gtt")?,
    })
}

/// What a process holds through one device node.
#[derive(Clone, Copy, Default)]
struct Holding {
    vram: u64,
    gtt: u64,
    /// What it asked KFD for as video memory. This overlaps with both of the others.
    kfd: u64,
}

/// One GPU's part of one kind of memory.
struct Share {
    held: u64,
    free: Option<u64>,
}

impl Host {
    /// What amdgpu holds for a process; none if it has no such GPU open.
    pub fn driver_memory(&self, process: &ProcessDir) -> Option<DriverMemory> {
        let signs = ["module/amdgpu", "class/kfd"];
        (signs.iter().any(|sign| self.0.sysfs.join(sign).exists())).then_some(())?;
        let mut holdings = drm_holdings(process);
        for (node, bytes) in self.kfd_requests(process.pid()) {
            holdings.entry(node).or_default().kfd = bytes;
        }
        let (mut vram, mut gtt, mut apu) = (Vec::new(), Vec::new(), false);
        for (node, holding) in &holdings {
            let device = self.0.sysfs.join("class/drm").join(node).join("device");
            let gpu = Gpu::at(&device);
            let [on_vram, on_gtt] = gpu.shares(*holding);
            apu |= gpu.is_apu && on_vram.held.max(on_gtt.held) > 0;
            vram.push(on_vram);
            gtt.push(on_gtt);
        }
        let host_ram = apu.then(|| self.free_memory().ok()).flatten();
        let gtt_limits = [headroom(&gtt), host_ram.map(|free| free.ram)];
        (!holdings.is_empty()).then(|| DriverMemory {
            vram: total(&vram),
            gtt: total(&gtt),
            vram_headroom: headroom(&vram),
            gtt_headroom: gtt_limits.into_iter().flatten().min(),
            apu,
        })
    }

    /// The video memory requested through KFD, by render node.
    fn kfd_requests(&self, pid: u32) -> Vec<(String, u64)> {
        let kfd = self.0.sysfs.join("class/kfd/kfd");
        let (process, nodes) = (kfd.join(format!("proc/{pid}")), kfd.join("topology/nodes"));
        if !process.exists() {
            return Vec::new();
        }
        let request = |node: &Path| {
            let gpu = read::number(node.join("gpu_id")).ok()?;
            let bytes = read::number(process.join(format!("vram_{gpu}"))).ok()?;
            let properties = read::file(node.join("properties")).ok()?;
            let minor: u32 = read::decimal(read::field(&properties, "drm_render_minor")?)?;
            // The driver's counter can fall below zero, and then reads as nearly 2^64.
            (bytes < 1 << 63).then(|| (format!("renderD{minor}"), bytes))
        };
        (read::names(&nodes).filter_map(|node| request(&nodes.join(node)))).collect()
    }
}

fn drm_holdings(process: &ProcessDir) -> BTreeMap<String, Holding> {
    let (mut holdings, mut seen) = (BTreeMap::<_, Holding>::new(), BTreeSet::new());
    let descriptors = read::numbered(&process.folder, "fd").into_iter().flatten();
    for fd in descriptors.take(MAX_DESCRIPTORS) {
        // Unlike `stat`, reading the link never waits for the file's own file system.
        if let Ok(link) = rustix::fs::readlinkat(&process.folder, format!("fd/{fd}"), Vec::new())
            && let Some(node) = link
                .to_str()
                .ok()
                .and_then(|link| link.strip_prefix("/dev/dri/"))
            && let Ok(fdinfo) = process.read(&format!("fdinfo/{fd}"))
            && let Some(client) = parse_client(&fdinfo)
            && seen.insert((client.identity.0.to_vec(), client.identity.1.to_vec()))
        {
            let node = node.trim_end_matches(" (deleted)").to_owned();
            let holding = holdings.entry(node).or_default();
            holding.vram = holding.vram.saturating_add(client.vram);
            holding.gtt = holding.gtt.saturating_add(client.gtt);
        }
    }
    holdings
}

struct Gpu {
    is_apu: bool,
    /// An APU whose carve-out is smaller than its GTT places requests for video memory in GTT.
    prefers_gtt: bool,
    vram_free: Option<u64>,
    gtt_free: Option<u64>,
}

impl Gpu {
    fn at(device: &Path) -> Self {
        let figure = |name: &str| read::number(device.join(format!("mem_info_{name}"))).ok();
        let (vram, gtt) = (figure("vram_total"), figure("gtt_total"));
        let free = |total: Option<u64>, used| Some(total?.saturating_sub(figure(used)?));
        // The driver shows these for cards only.
        let card_files = ["board_info", "mem_info_vram_vendor"];
        let is_apu = gtt.is_some() && !card_files.iter().any(|name| device.join(name).exists());
        Self {
            is_apu,
            prefers_gtt: is_apu && vram < gtt,
            vram_free: free(vram, "vram_used"),
            gtt_free: free(gtt, "gtt_used"),
        }
    }

    /// Video memory and GTT. KFD's figure adds only what fdinfo does not account for.
    fn shares(&self, Holding { vram, gtt, kfd }: Holding) -> [Share; 2] {
        let share = |held, free| Share { held, free };
        if self.prefers_gtt {
            // A full carve-out stops nothing here, so it has no headroom.
            let gtt = gtt.max(kfd.saturating_sub(vram));
            [share(vram, None), share(gtt, self.gtt_free)]
        } else {
            // What was evicted from video memory is in GTT.
            let vram = vram.max(kfd.saturating_sub(gtt));
            [share(vram, self.vram_free), share(gtt, self.gtt_free)]
        }
    }
}

fn total(shares: &[Share]) -> u64 {
    (shares.iter().map(|share| share.held)).fold(0, u64::saturating_add)
}

/// Scaled by each GPU's part, so a full GPU that the process hardly uses raises no alarm.
fn headroom(shares: &[Share]) -> Option<u64> {
    let total = u128::from(total(shares));
    (shares.iter())
        .filter_map(|share| (u128::from(share.free?) * total).checked_div(share.held.into()))
        .filter_map(|bytes| bytes.try_into().ok())
        .min()
}
