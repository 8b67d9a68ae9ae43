//! Has many processes and containers come and go, to see what the daemon keeps of them.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use super::{Load, Usage};
use crate::{Daemon, DaemonBuilder, Metrics, Namespace, Rocm, cache, patience};

const PROCESSES_AT_ONCE: usize = 250;
const CONTAINERS_AT_ONCE: usize = 10;

/// The daemon's usage with nothing to trace, at three moments.
#[derive(Debug)]
pub struct Soak {
    /// At its start.
    pub fresh: Usage,
    /// Halfway, when its code is in memory and its caches are filled.
    pub halfway: Usage,
    /// At the end.
    pub after: Usage,
}

/// Runs so many forked processes that leak signals, and so many containers of one image.
///
/// Panics unless every container is counted, and threads, descriptors, links and map entries go
/// back to where they began. `settle` runs before each reading of the memory.
pub fn soak(daemon: DaemonBuilder, processes: usize, containers: usize, settle: impl Fn()) -> Soak {
    let (host, image) = (Rocm::selected(), Rocm::selected());
    let namespace = Namespace::create();
    let daemon = daemon.libraries([host.hsa()]).inside(&namespace).start();
    let fresh = at_rest(&daemon);

    let run = |processes: usize, containers: usize| {
        let mut parent = Load::of(namespace.spawn(&mut host.command("load")));
        for done in (0..processes).step_by(PROCESSES_AT_ONCE) {
            parent.tell("wave", PROCESSES_AT_ONCE.min(processes - done) as u64);
        }
        drop(parent);
        for done in (0..containers).step_by(CONTAINERS_AT_ONCE) {
            let count = CONTAINERS_AT_ONCE.min(containers - done);
            run_containers(&daemon, &namespace, &image, count);
        }
        let give_up = Instant::now() + patience();
        while let now = at_rest(&daemon)
            && holdings(&now) != holdings(&fresh)
        {
            assert!(Instant::now() < give_up, "{fresh:?} became {now:?}");
        }
        settle();
        at_rest(&daemon)
    };
    Soak {
        fresh,
        halfway: run(processes / 2, containers / 2),
        after: run(processes.div_ceil(2), containers.div_ceil(2)),
    }
}

fn holdings(usage: &Usage) -> (u64, usize, usize, usize) {
    (
        usage.threads,
        usage.descriptors,
        usage.links,
        usage.map_entries,
    )
}

/// The least of a few readings, since a sample or a scrape holds a descriptor for a moment.
fn at_rest(daemon: &Daemon) -> Usage {
    let readings = (0..3).map(|_| {
        daemon.scrape_fresh();
        Usage::of(&daemon.process)
    });
    let least = readings.min_by_key(|usage| (usage.descriptors, usage.threads, usage.links));
    least.expect("there are readings")
}

/// Runs them until the daemon has counted an allocation in each, which they never free.
fn run_containers(daemon: &Daemon, namespace: &Namespace, image: &Rocm, count: usize) {
    let counted = |metrics: &Metrics| {
        let labels = [("resource", "hsa_memory")];
        metrics.select("hipleak_acquired_total", &labels).len()
    };
    daemon.wait_until("the last containers to go", |metrics| counted(metrics) == 0);
    let layers = cache::scratch().expect("a folder for the layers");
    let start = |number: usize| {
        namespace.spawn(&mut container(
            image,
            &layers.path().join(number.to_string()),
        ))
    };
    let started: Vec<_> = (0..count).map(start).collect();
    let mut containers: Vec<_> = started.into_iter().map(Load::of).collect();
    daemon.wait_until("every container to be counted", |metrics| {
        for container in &mut containers {
            container.tell("allocate", 4096);
        }
        counted(metrics) == count
    });
    for container in &mut containers {
        container.process.close_input();
        assert!(container.process.wait().success(), "a container failed");
    }
}

/// `load.c` in PID and mount namespaces of its own, with an overlay over the image's folder.
fn container(image: &Rocm, layer: &Path) -> Command {
    const SCRIPT: &str = r#"mount -t overlay overlay -o "lowerdir=$0,upperdir=upper,workdir=work" "$0" && exec env "$@""#;
    for dir in ["upper", "work"] {
        fs::create_dir_all(layer.join(dir)).expect("a folder for the layer");
    }
    let mut command = Command::new("unshare");
    command.args(["--pid", "--mount", "--fork", "--kill-child", "--wd"]);
    command
        .arg(layer)
        .args(["sh", "-c", SCRIPT])
        .arg(image.dir());
    for (name, value) in image.environment(&[]) {
        command.arg(OsString::from_iter([name.as_ref(), "=".as_ref(), &*value]));
    }
    command.arg(image.program("load"));
    command
}
