//! Overlay mounts, nested namespaces and the names of pods.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hipleak_testbed::{Cgroup, Namespace, Puppet, Rocm, cache, wait_until};

use crate::support::*;

/// A container's root: a writable layer over the folder of a copy, which is its image.
struct Overlay {
    root: PathBuf,
    hsa: PathBuf,
    /// The shell command that mounts it.
    mount: String,
}

impl Overlay {
    fn prepare(image: &Rocm, dir: &Path) -> Self {
        let [root, upper, work] = ["root", "upper", "work"].map(|name| dir.join(name));
        for dir in [&root, &upper, &work] {
            fs::create_dir_all(dir).unwrap();
        }
        let [lower, upper, work, at] = [image.dir(), &upper, &work, &root].map(Path::display);
        let layers = format!("lowerdir={lower},upperdir={upper},workdir={work}");
        Self {
            mount: format!("mount -t overlay overlay -o '{layers}' '{at}'"),
            hsa: root.join(image.hsa().file_name().unwrap()),
            root,
        }
    }
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn containers_of_one_image_count_each_call_once_and_can_be_removed() {
    let (rocm, layers) = (Rocm::selected(), cache::scratch().unwrap());
    let namespace = Namespace::create();
    let daemon = daemon().inside(&namespace).start();
    let mut containers = Vec::new();
    for name in ["a", "b", "c", "d"] {
        let overlay = Overlay::prepare(&rocm, &layers.path().join(name));
        namespace.run(Command::new("sh").args(["-c", &overlay.mount]));
        let mut puppet = Puppet::inside(&namespace, &rocm);
        wait_until_probed(&daemon, &puppet.load(&overlay.hsa).process, &overlay.hsa);
        puppet.tell("init");
        containers.push((overlay, puppet));
    }

    // The oldest goes first, since its mount is the one that the first probes went through.
    while !containers.is_empty() {
        for (_, puppet) in &mut containers {
            puppet.tell("create 100").tell("destroy 40");
        }
        let metrics = daemon.scrape_fresh();
        for (_, puppet) in &containers {
            assert_eq!(calls(&metrics, puppet.pid(), SIGNAL), Some(puppet.totals()));
        }
        let (overlay, stopped) = containers.remove(0);
        drop(stopped);
        wait_until("the stopped container's mount to be free", || {
            let mut umount = namespace.spawn(Command::new("umount").arg(&overlay.root));
            umount.wait().success()
        });
    }
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_daemon_in_a_pid_namespace_reports_what_it_can_see_by_its_ids_there() {
    let (rocm, namespace) = (Rocm::selected(), Namespace::create());
    let daemon = daemon_on(&rocm).inside(&namespace).start();
    let mut outside = hsa_puppet(&rocm);
    outside.tell("create 1");
    let mut beside = Puppet::inside(&namespace, &rocm);
    beside.load(rocm.hsa()).tell("init").tell("create 2");
    let mut below = nested_puppet(&namespace, &rocm, "true", |_| {});
    below.load(rocm.hsa()).tell("init").tell("create 3");

    let metrics = daemon.scrape_fresh();
    assert_ne!(beside.pid(), beside.process.host_pid());
    assert_eq!(metrics.outstanding(beside.pid(), SIGNAL), Some(2));
    assert_eq!(metrics.outstanding(below.pid(), SIGNAL), Some(3));
    assert_eq!(metrics.select("hipleak_process_info", &[]).len(), 2);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_leaker_in_a_pod_gets_the_pods_names() {
    const UID: &str = "8f1c2d3e-4a5b-4c6d-8e7f-9a0b1c2d3e4f";
    let id = "0123456789abcdef".repeat(4);
    let (rocm, node) = (Rocm::selected(), cache::scratch().unwrap());
    let logs = node.path().join("var/log");
    fs::create_dir_all(logs.join(format!("pods/serving_llama-0_{UID}"))).unwrap();
    fs::create_dir_all(logs.join("containers")).unwrap();
    fs::write(
        logs.join(format!("containers/llama-0_serving_server-{id}.log")),
        "",
    )
    .unwrap();
    let pod = format!("kubepods-burstable-pod{}.slice", UID.replace('-', "_"));
    let path = format!("kubepods.slice/kubepods-burstable.slice/{pod}/cri-containerd-{id}.scope");
    let cgroup = Cgroup::create(&path).unwrap();

    let namespace = Namespace::create();
    let daemon = daemon().args([Path::new("--path.rootfs"), node.path()]);
    let daemon = daemon.inside(&namespace).start();
    // Only the container has this mount, so the library's path means nothing to the daemon.
    let overlay = Overlay::prepare(&rocm, &node.path().join("snapshot"));
    let mut puppet = nested_puppet(&namespace, &rocm, &overlay.mount, |command| {
        cgroup.holds(command);
    });
    let pid = puppet.load(&overlay.hsa).tell("init").pid();
    let metrics = daemon.wait_until("the leak to show", |metrics| {
        puppet.tell("create 10");
        calls(metrics, pid, SIGNAL).is_some_and(|(made, _)| made > 0)
    });

    let info = metrics.process(pid).unwrap();
    let names = ["namespace", "pod", "container", "unit"].map(|label| info.label(label));
    assert_eq!(names, ["serving", "llama-0", "server", ""]);
}
