//! The memory that amdgpu holds for a process, which neither RSS nor a cgroup shows.

use std::collections::BTreeMap;
use std::path::Path;

use super::fdinfo::{self, Holding};
use super::kfd::{Kfd, Node};
use super::{GpuMemory, Share};
use crate::collect::procfs::{Host, ProcessDir, read};
use crate::text::printable;

const HIDDEN_TOPOLOGY: &str = "KFD's topology is closed to hipleak, so the time until a GPU is \
    full is unknown; allow it the DRM devices (DeviceAllow=char-226 rw)";

/// None if the process has no such GPU open.
pub(crate) fn memory(host: &Host, process: &ProcessDir, host_pid: u32) -> Option<GpuMemory> {
    let sysfs = host.sysfs();
    let signs = ["module/amdgpu", "class/kfd"];
    (signs.iter().any(|sign| sysfs.join(sign).exists())).then_some(())?;
    let (kfd, mut holdings) = (Kfd::at(sysfs), fdinfo::holdings(process));
    let requests = kfd.requests(host_pid);
    if holdings.is_empty() && requests.is_empty() {
        return None;
    }
    let (nodes, all_requested) = (kfd.nodes(), sum(requests.values().copied()));
    let mut requested: BTreeMap<_, _> = (nodes.iter())
        .filter_map(|node| Some((node.drm_name.clone(), *requests.get(&node.gpu_id)?)))
        .collect();
    let version = read::file(sysfs.join("module/amdgpu/version")).unwrap_or_default();
    let mut memory = GpuMemory {
        driver: printable([b"amdgpu ", &version[..]].concat().trim_ascii()),
        ..GpuMemory::default()
    };
    if requested.len() < requests.len() {
        // Which GPU has what is unknown, unless there is only one. The total still is known.
        if holdings.len() != 1 {
            let most = |of: fn(&Holding) -> u64| holdings.values().map(of).max().unwrap_or(0);
            let (vram, gtt) = (most(|holding| holding.vram), most(|holding| holding.gtt));
            holdings = [(String::new(), Holding { vram, gtt })].into();
            memory.blind_spot = Some(HIDDEN_TOPOLOGY.to_owned());
        }
        requested = (holdings.keys().map(|name| (name.clone(), all_requested))).collect();
    }
    for name in requested.keys() {
        holdings.entry(name.clone()).or_default();
    }
    for (name, mut holding) in holdings {
        let own = requested.get(&name).copied().unwrap_or(0);
        // With peer access, each GPU's fdinfo also has the buffers that lie on the others.
        let peers = all_requested.saturating_sub(own);
        holding.vram -= peers.min(holding.vram.saturating_sub(own));
        let gpu = Gpu::at(sysfs, &name).or_partition(&name, &kfd, &nodes);
        let [vram, gtt] = gpu.shares(holding, own);
        memory.apu |= gpu.is_apu && vram.held.max(gtt.held) > 0;
        memory.vram.push(vram);
        memory.gtt.push(gtt);
    }
    if !requests.is_empty() {
        memory.gtt = count_once(memory.gtt).into_iter().collect();
    }
    if memory.apu
        && let Ok(host) = host.free_memory()
    {
        for share in &mut memory.gtt {
            share.free = Some(share.free.map_or(host.ram, |free| free.min(host.ram)));
        }
    }
    Some(memory)
}

/// KFD maps each host buffer for all GPUs. It is charged to one, which is thus the fullest.
fn count_once(gtt: Vec<Share>) -> Option<Share> {
    let held = gtt.iter().map(|share| share.held).max()?;
    let rank = |share: &Share| (share.held <= held / 2, share.free.unwrap_or(u64::MAX));
    let fullest = gtt.into_iter().min_by_key(rank)?;
    Some(Share { held, ..fullest })
}

fn sum(bytes: impl Iterator<Item = u64>) -> u64 {
    bytes.fold(0, u64::saturating_add)
}

struct Gpu {
    name: String,
    is_apu: bool,
    /// An APU whose carve-out is smaller than its GTT places requests for video memory in GTT.
    prefers_gtt: bool,
    vram_free: Option<u64>,
    gtt_free: Option<u64>,
}

impl Gpu {
    fn at(sysfs: &Path, node: &str) -> Self {
        let device = sysfs.join("class/drm").join(node).join("device");
        let figure = |name: &str| read::number(device.join(format!("mem_info_{name}"))).ok();
        let (vram, gtt) = (figure("vram_total"), figure("gtt_total"));
        let free = |total: Option<u64>, used| Some(total?.saturating_sub(figure(used)?));
        // The driver shows these for cards only.
        let card_files = ["board_info", "mem_info_vram_vendor"];
        let is_apu = gtt.is_some() && !card_files.iter().any(|name| device.join(name).exists());
        Self {
            name: name(&device, node),
            is_apu,
            prefers_gtt: is_apu && vram < gtt,
            vram_free: free(vram, "vram_used"),
            gtt_free: free(gtt, "gtt_used"),
        }
    }

    /// The first partition has the whole card's `mem_info_*`, and the others have none.
    fn or_partition(mut self, name: &str, kfd: &Kfd, nodes: &[Node]) -> Self {
        if let Some(node) = nodes.iter().find(|node| node.drm_name == name) {
            let on_card = |other: &&Node| node.card.is_some() && other.card == node.card;
            if self.vram_free.is_none() || nodes.iter().filter(on_card).count() > 1 {
                self.vram_free = self.vram_free.into_iter().chain(kfd.free(node)).min();
            }
        }
        self
    }

    /// Video memory and GTT. KFD's figure adds only what fdinfo does not account for.
    fn shares(&self, Holding { vram, gtt }: Holding, requested: u64) -> [Share; 2] {
        let share = |held, free| Share {
            gpu: self.name.clone(),
            held,
            free,
        };
        if self.prefers_gtt {
            // A full carve-out stops nothing here, so it has no headroom.
            let gtt = gtt.max(requested.saturating_sub(vram));
            [share(vram, None), share(gtt, self.gtt_free)]
        } else {
            // What was evicted from video memory is in GTT.
            let vram = vram.max(requested.saturating_sub(gtt));
            [share(vram, self.vram_free), share(gtt, self.gtt_free)]
        }
    }
}

/// Only server cards know their product name. Others go by their PCI id.
fn name(device: &Path, node: &str) -> String {
    let text = |file| {
        let text = printable(read::file(device.join(file)).ok()?.trim_ascii());
        (!text.is_empty()).then_some(text)
    };
    let model = (text("product_name"))
        .or_else(|| Some(format!("AMD GPU {}", text("device")?)))
        .unwrap_or_else(|| "AMD GPU".to_owned());
    match node {
        "" => model,
        node => format!("{model} ({})", printable(node)),
    }
}
