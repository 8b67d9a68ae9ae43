use super::Tree;

const ID: &str = "3f1c9a7be2d04c5e8a6b1d2f3e4c5a6b7c8d9e0f1a2b3c4d5e6f708192a3b4c5";
const SHORT: &str = "3f1c9a7be2d0";
const UID: &str = "0c5e2f6a-7b1d-4e3c-9a8f-1d2e3f4a5b6c";

/// The unit, container, pod, namespace and job, with `|` between them.
fn names(tree: &Tree, cgroups: &str) -> String {
    let cgroups =
        (cgroups.replace("ID", ID).replace("POD", UID)).replace("P_D", &UID.replace('-', "_"));
    tree.write_own("cgroup", cgroups + "\n");
    let names = tree.host().workload(&tree.process());
    [
        names.unit,
        names.container,
        names.pod,
        names.namespace,
        names.hpc_job,
    ]
    .join("|")
}

#[test]
fn units_are_spelt_as_systemctl_takes_them() {
    let tree = Tree::new();
    for (cgroups, unit) in [
        ("0::/", ""),
        (
            "0::/system.slice/ollama.service/runner.scope",
            "ollama.service",
        ),
        (
            r"0::/system.slice/system-llm.slice/llm@a\x2db:1.service",
            r"llm@a\x2db:1.service",
        ),
        (
            "0::/system.slice/_memory.service (deleted)",
            "memory.service",
        ),
        (
            "0::/user.slice/user-1000.slice/session-3.scope",
            "session-3.scope",
        ),
        (
            "0::/user.slice/user-1000.slice/user@1000.service/app.slice/comfy.service",
            "comfy.service",
        ),
        ("0::/../vllm.service", "vllm.service"),
        (
            "4:memory:/user.slice/user@7.service\n1:name=systemd:/user.slice/user@7.service/a.service\n0::/",
            "a.service",
        ),
        (
            "4:memory:/system.slice/a.service\n1:name=systemd:/",
            "a.service",
        ),
        (
            "0::/system.slice/slurm_exporter.service",
            "slurm_exporter.service",
        ),
        (
            "0::/\u{1b}[2J\u{202e}.service",
            r"\u{1b}[2J\u{202e}.service",
        ),
    ] {
        assert_eq!(names(&tree, cgroups), format!("{unit}||||"), "{cgroups}");
    }
    let long = format!("0::/{}.service", "\u{1}".repeat(240));
    assert_eq!(names(&tree, &long).len(), 255 + 4);
}

#[test]
fn containers_have_their_name_or_short_id() {
    let tree = Tree::new();
    for cgroups in [
        "0::/system.slice/docker-ID.scope",
        "0::/../docker-ID.scope",
        "0::/../ID",
        "0::/system.slice/nerdctl-ID.scope",
        "0::/machine.slice/libpod-ID.scope/container",
        "0::/libpod_parent/libpod-ID",
        "4:memory:/docker/ID\n1:name=systemd:/docker/ID\n0::/system.slice/containerd.service",
    ] {
        assert_eq!(names(&tree, cgroups), format!("|{SHORT}|||"), "{cgroups}");
    }
    tree.write(
        "var/lib/containers/storage/overlay-containers/containers.json",
        format!(r#"[{{"id":"00"}},{{"id":"{ID}","names":["whisper"],"layer":"ab"}}]"#),
    );
    assert_eq!(
        names(&tree, "0::/system.slice/asr.service/libpod-payload-ID"),
        "asr.service|whisper|||"
    );
    tree.write(
        format!("var/lib/docker/containers/{ID}/config.v2.json"),
        r#"{"Config":{"Labels":{"Name":"no"}},"MountPoints":{"/v":{"Name":"no"}},"Name":"/frigate"}"#,
    );
    assert_eq!(
        names(&tree, "0::/system.slice/docker-ID.scope"),
        "|frigate|||"
    );
}

#[test]
fn pods_are_named_on_every_driver_and_runtime() {
    let (bare, node) = (Tree::new(), Tree::new());
    node.write(
        "var/log/pods/kube-system_dns_11111111-7b1d-4e3c-9a8f-1d2e3f4a5b6c/dns/0.log",
        "",
    );
    node.write(
        format!("var/log/pods/ml_llm-0_{UID}/model-server/0.log"),
        "",
    );
    node.write(
        format!("var/log/containers/llm-0_ml_proxy-{}.log", "0".repeat(64)),
        "",
    );
    node.write(
        format!("var/log/containers/llm-0_ml_model-server-{ID}.log"),
        "",
    );
    for cgroups in [
        "0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podP_D.slice/cri-containerd-ID.scope",
        "0::/kubepods.slice/kubepods-podP_D.slice/crio-ID.scope/container",
        "0::/../../kubepods-besteffort-podP_D.slice/docker-ID.scope",
        "0::/kubepods/besteffort/podPOD/ID",
        "0::/../../podPOD/crio-ID",
        "0::/system.slice/containerd.service/kubepods-burstable-podP_D.slice:cri-containerd:ID",
        "4:memory:/kubepods/podPOD/ID\n1:name=systemd:/system.slice/k3s.service\n0::/",
    ] {
        assert_eq!(
            names(&bare, cgroups),
            format!("|{SHORT}|{UID}||"),
            "{cgroups}"
        );
        assert_eq!(
            names(&node, cgroups),
            "|model-server|llm-0|ml|",
            "{cgroups}"
        );
    }
}

#[test]
fn long_names_and_static_pods_are_found() {
    let (tree, pod) = (Tree::new(), "p".repeat(200));
    let log = format!("{pod}_ml_server-{ID}");
    tree.write(format!("var/log/containers/{}.log", &log[..251]), "");
    assert_eq!(
        names(&tree, "0::/kubepods/podPOD/ID"),
        format!("|server|{pod}|ml|")
    );
    let hash = &ID[..32];
    tree.write(format!("var/log/pods/ml_static_{hash}/a/0.log"), "");
    assert_eq!(
        names(&tree, &format!("0::/kubepods/pod{hash}")),
        "||static|ml|"
    );
}

#[test]
fn slurm_jobs_have_their_number() {
    let tree = Tree::new();
    for cgroups in [
        "4:memory:/slurm_gpu01/uid_1000/job_8812/step_0/task_0\n1:name=systemd:/system.slice/slurmd.service",
        "4:memory:/\n3:freezer:/slurm/uid_1000/job_8812/step_batch",
        "0::/system.slice/gpu01_slurmstepd.scope/job_8812/step_batch/user/task_0",
    ] {
        assert_eq!(names(&tree, cgroups), "||||8812", "{cgroups}");
    }
    assert_eq!(names(&tree, "0::/ci/job_8812"), "||||");
    let by_sluid = "0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0";
    for (id, expected) in [("8812", "||||8812"), ("1<b>", "||||s5K1KKYAYG5D00")] {
        tree.write_own("environ", format!("MY_SLURM_JOB_ID=1\0SLURM_JOB_ID={id}\0"));
        assert_eq!(names(&tree, by_sluid), expected);
    }
}

const JOB: &str = "0::/system.slice/slurmstepd.scope/job_8/step_batch/user/task_0\n";

/// The job and user of a process with these variables, separated by spaces.
fn squeue(tree: &Tree, variables: &str) -> String {
    tree.write_own("cgroup", JOB);
    tree.write_own("status", "Uid:\t1000\t1000\t1000\t1000\n");
    tree.write_own("environ", variables.replace(' ', "\0"));
    let names = tree.host().workload(&tree.process());
    format!("{} {}", names.hpc_job, names.hpc_user)
}

#[test]
fn tasks_and_users_are_named_as_squeue_names_them() {
    let tree = Tree::new();
    let array = "SLURM_ARRAY_JOB_ID=1 SLURM_ARRAY_TASK_ID=7";
    let parts = "SLURM_JOB_ID_HET_GROUP_0=7 SLURM_JOB_ID_HET_GROUP_1=8";
    for (variables, expected) in [
        (
            format!("SLURM_JOB_ID=8 {array} SLURM_JOB_USER=a.b"),
            "1_7 a.b",
        ),
        (format!("SLURM_JOB_ID=7 {parts}"), "7+1 1000"),
        (format!("SLURM_JOB_ID=9 {array}"), "8 1000"),
        (
            format!("SLURM_JOB_ID=8 {array}<b> SLURM_JOB_USER=<b>"),
            "8 1000",
        ),
    ] {
        assert_eq!(squeue(&tree, &variables), expected, "{variables}");
    }
    tree.write("etc/passwd", "root:x:0:1000::/:\nlocal:x:1000:0::/:\n");
    assert_eq!(
        squeue(&tree, "SLURM_JOB_ID=8 SLURM_JOB_USER=root"),
        "8 local"
    );

    // The job's script still has what a container has cleared.
    tree.write("proc/77/stat", super::stat(b"bash", 'S', 0));
    tree.write("proc/77/cgroup", JOB);
    tree.write("proc/77/status", "Uid:\t1000\n");
    tree.write(
        "proc/77/environ",
        format!("SLURM_JOB_ID=8 {array}").replace(' ', "\0"),
    );
    assert_eq!(squeue(&tree, ""), "1_7 local");
}

#[test]
fn the_telling_path_names_the_container_or_else_is_deepest() {
    let tree = Tree::new();
    let docker = format!("/docker/{ID}");
    for (other, path) in [
        ("/a.slice/b.slice/c.service", docker.as_str()),
        ("/", "/a.slice/c.service"),
    ] {
        tree.write_own("cgroup", format!("4:memory:{path}\n0::{other}\n"));
        assert_eq!(tree.process().cgroup_path().unwrap(), path);
    }
}
