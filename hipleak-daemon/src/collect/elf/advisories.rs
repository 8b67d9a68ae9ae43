//! Publicly reported leaks, by release. `docs/support.md` shows the same table.

use std::ops::RangeInclusive;

use super::version::{Release, Version};
use crate::catalog::Runtime;
use crate::model::Advisory;

pub(super) struct KnownLeak {
    pub id: &'static str,
    releases: RangeInclusive<Release>,
    /// The affected builds, where not all are. A file gives either HIP's own build number or the
    /// ROCm release (`60401`), so both are listed.
    builds: &'static [u32],
    leak: &'static str,
    fix: &'static str,
    pub reference: &'static str,
}

const UNFIXED: Release = (u32::MAX, 0);

/// Leaks in HIP, gravest first. No report ties one to a version of another runtime.
pub(super) const HIP: &[KnownLeak] = &[
    KnownLeak {
        id: "hip-event-signal-leak",
        releases: (7, 1)..=(7, 1),
        builds: &[],
        leak: "a leak of one HSA signal for each event that is recorded and waited on",
        fix: "Upgrade to ROCm 7.2.4 or later.",
        reference: "https://bugs.launchpad.net/bugs/2167138",
    },
    KnownLeak {
        id: "hip-memcpy-signal-leak",
        releases: (7, 1)..=(7, 1),
        builds: &[],
        leak: "a leak of about 0.9 KiB of host memory, in HSA signals, for each hipMemcpy",
        fix: "Upgrade to ROCm 7.2.4 or later.",
        reference: "https://github.com/ROCm/legacy-rocm-build/issues/6573",
    },
    KnownLeak {
        id: "hip-memcpy-signal-leak",
        releases: (7, 2)..=(7, 2),
        builds: &[26_015, 70_200],
        leak: "a leak of about two HSA signals for each hipMemcpy, which one report saw on 7.2.0",
        fix: "Upgrade to ROCm 7.2.4 or later.",
        reference: "https://github.com/ROCm/legacy-rocm-build/issues/5921",
    },
    KnownLeak {
        id: "hip-stream-wait-signal-leak",
        releases: (6, 3)..=(7, 12),
        builds: &[],
        leak: "a leak of HSA signals when streams wait on each other's events. Without a GPU and on \
            busy CPUs, 6.4.3 really leaks in this way, and 6.3.3 and 7.2.4 do not",
        fix: "Destroying the streams returns the signals. Probably fixed by rocm-systems pull request \
            4653 (April 2026); use a ROCm that has it.",
        reference: "https://github.com/ROCm/legacy-rocm-build/issues/5948",
    },
    KnownLeak {
        id: "hip-stream-destroy-leak",
        releases: (5, 2)..=(5, 7),
        builds: &[],
        leak: "a leak of one HSA signal for each stream that is destroyed",
        fix: "Reuse streams, or upgrade to ROCm 6.3 or later.",
        reference: "https://github.com/ROCm/ROCclr/issues/39",
    },
    KnownLeak {
        id: "hip-graph-update-leak",
        releases: (6, 4)..=UNFIXED,
        builds: &[],
        leak: "a leak of kernel-argument memory for each hipGraphExecUpdate, until the graph exec is destroyed",
        fix: "Destroy and instantiate the exec now and then. For llama.cpp, set GGML_CUDA_DISABLE_GRAPHS=1.",
        reference: "https://github.com/ROCm/rocm-systems/issues/10713",
    },
    KnownLeak {
        id: "hip-mem-release-leak",
        releases: (6, 4)..=(6, 4),
        builds: &[43_482, 43_483, 60_400, 60_401],
        leak: "a leak of device memory, because hipMemRelease frees nothing",
        fix: "Upgrade to ROCm 6.4.2 or later.",
        reference: "https://github.com/ROCm/hip/issues/3781",
    },
    KnownLeak {
        id: "hip-mem-unmap-leak",
        releases: (7, 2)..=(7, 2),
        builds: &[],
        leak: "device memory that outlives hipMemUnmap and hipMemRelease while its addresses stay reserved",
        fix: "Free the address range too, or use a ROCm that has rocm-systems pull request 4363.",
        reference: "https://github.com/ROCm/legacy-rocm-build/issues/6021",
    },
    KnownLeak {
        id: "hip-ipc-memory-leak",
        releases: (7, 0)..=(7, 2),
        builds: &[],
        leak: "device memory that outlives hipFree once it has been shared through an IPC handle",
        fix: "Try HSA_ENABLE_IPC_MODE_LEGACY=1, which breaks IPC altogether on some systems.",
        reference: "https://github.com/ROCm/hip/issues/3886",
    },
    KnownLeak {
        id: "hip-module-unload-leak",
        releases: (5, 6)..=(5, 6),
        builds: &[31_061, 50_600],
        leak: "a leak of memory for each hipModuleLoad and hipModuleUnload",
        fix: "Upgrade to ROCm 5.6.1 or later.",
        reference: "https://github.com/ROCm/legacy-rocm-build/issues/2289",
    },
];

/// The leaks reported for `version`. A lower bound gets those of both releases that its symbol
/// versions suggest, and says so.
pub(super) fn matching(runtime: Runtime, version: &Version) -> Vec<Advisory> {
    let (releases, build, doubt) = match (runtime, version) {
        (Runtime::Hip, &Version::Exact { release, build, .. }) => ([release; 2], build, ""),
        (Runtime::Hip, &Version::AtLeast((major, minor))) => (
            [(major, minor), (major, minor + 1)],
            None,
            " The file gives only a lower bound, so it may be a later release.",
        ),
        _ => return Vec::new(),
    };
    let mut advisories: Vec<_> = (HIP.iter())
        .filter(|known| releases.iter().any(|it| known.releases.contains(it)))
        .filter(|known| known.builds.is_empty() || build.is_none_or(|b| known.builds.contains(&b)))
        .map(|known| Advisory {
            id: known.id.to_owned(),
            summary: format!("HIP {version} may be affected by {}.{doubt}", known.leak),
            fix: known.fix.to_owned(),
            reference: known.reference.to_owned(),
        })
        .collect();
    // The id is a label, so it must not repeat.
    advisories.dedup_by(|a, b| a.id == b.id);
    advisories
}
