//! Whatever is done to a file, its parser keeps its promises.

use super::kernel_log::{FAULT, GPU};
use super::{STATUS, limits, process, stat};
use crate::collect::gpu::fault::{Message, parse_record};
use crate::collect::gpu::tests::amdgpu;
use crate::collect::procfs::{self, maps, usage, workload};

#[test]
fn damaged_files_never_panic() {
    let texts = [
        amdgpu::fdinfo(4, 1 << 30, 4096),
        format!("3,1,2,-;{GPU}{FAULT} for process a pid 7 thread b pid 8)"),
        format!("3,1,2,-;{GPU}3 new uncorrectable hardware errors detected in umc block"),
        format!(
            "0::/slurm/job_1/kubepods-pod{0}.slice:cri:{0}{0}",
            "ab".repeat(16)
        ),
        format!(
            "35 24 0:30 /.. /a\\040b ro\ninclude /a/*\n{STATUS}{}",
            limits::LIMITS
        ),
    ];
    let mut samples = texts.map(String::into_bytes).to_vec();
    samples.extend([stat(b"a) b", 'S', 0), process::MAPS.to_vec()]);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut text = samples[random.usize(..samples.len())].clone();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..=text.len());
            let end = text.len().min(start + random.usize(..12));
            let patches: [&[u8]; 7] = [
                b"",
                b" ",
                b"\n",
                b")(",
                b"\xff\\",
                b" pid ",
                b"18446744073709551615",
            ];
            text.splice(start..end, random.choice(patches).unwrap().iter().copied());
        }
        for line in text.split(|&byte| byte == b'\n') {
            assert!(maps::parse_executable_mapping(line).is_none_or(|map| map.start < map.end));
            assert!(parse_record(line).is_none_or(|it| it.message != Message::Process(Some(0))));
            procfs::cgroup_mount::parse_mount(line);
        }
        assert!(
            workload::parse_clues(&text)
                .container_id
                .is_none_or(|id| id.len() == 64)
        );
        assert!(procfs::process::parse_stat(&text).is_none_or(|it| it.cpu_seconds.is_finite()));
        crate::collect::gpu::fdinfo::parse_client(&text);
        procfs::libraries::parse_loader_config(&text);
        usage::parse_memory(&text);
        usage::parse_descriptor_limit(&text);
    }
}
