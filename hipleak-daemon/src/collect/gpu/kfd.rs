//! What KFD, amdgpu's compute interface, says of GPUs and processes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::collect::procfs::read;

pub struct Kfd(PathBuf);

/// A GPU, or one partition of it.
pub struct Node {
    pub gpu_id: u64,
    /// Its name in `/dev/dri`.
    pub drm_name: String,
    /// Its PCI domain, bus and device, which partitions share.
    pub card: Option<(u64, u64)>,
    pub size: Option<u64>,
}

impl Kfd {
    pub fn at(sysfs: &Path) -> Self {
        Self(sysfs.join("class/kfd/kfd"))
    }

    /// The video memory that a process has requested, by GPU id. Each buffer counts on one GPU.
    pub fn requests(&self, host_pid: u32) -> BTreeMap<u64, u64> {
        let process = self.0.join(format!("proc/{host_pid}"));
        read::names(&process)
            .filter_map(|name| read::decimal(name.as_encoded_bytes().strip_prefix(b"vram_")?))
            .filter_map(|gpu_id| Some((gpu_id, request(&process, gpu_id)?)))
            .collect()
    }

    /// The nodes that hipleak's device cgroup lets it read.
    pub fn nodes(&self) -> Vec<Node> {
        let nodes = self.0.join("topology/nodes");
        (read::names(&nodes).filter_map(|name| Node::at(&nodes.join(name)))).collect()
    }

    /// What is left of a node's size, by the same sum that KFD holds against it.
    pub fn free(&self, node: &Node) -> Option<u64> {
        let processes = self.0.join("proc");
        let requests =
            read::names(&processes).filter_map(|pid| request(&processes.join(pid), node.gpu_id));
        Some(requests.fold(node.size?, u64::saturating_sub))
    }
}

fn request(process: &Path, gpu_id: u64) -> Option<u64> {
    let bytes = read::number(process.join(format!("vram_{gpu_id}"))).ok()?;
    // The driver's counter can fall below zero, and then reads as nearly 2^64.
    (bytes < 1 << 63).then_some(bytes)
}

impl Node {
    fn at(folder: &Path) -> Option<Self> {
        // A CPU is a node too, with the id 0.
        let gpu_id = (read::number(folder.join("gpu_id")).ok()).filter(|&id| id != 0)?;
        let properties = read::file(folder.join("properties")).ok()?;
        let property = |key| read::size(&properties, key);
        let bank = read::file(folder.join("mem_banks/0/properties")).unwrap_or_default();
        Some(Self {
            gpu_id,
            drm_name: format!("renderD{}", property("drm_render_minor")?),
            // A partition's number takes the place of the PCI function.
            card: property("location_id").map(|id| (property("domain").unwrap_or(0), id >> 3)),
            size: read::size(&bank, "size_in_bytes"),
        })
    }
}
