//! Kills the daemon again and again while the process that it traces works on.

use std::time::{Duration, Instant};

use super::Load;
use crate::{DaemonBuilder, Rocm, wait_until};

/// About as long as a stop takes.
const STOP: Duration = Duration::from_millis(200);

/// Sends `SIGKILL` to so many daemons, in turn as they start, run and stop.
///
/// Panics unless, after each kill, the traced process goes on getting right results and the next
/// daemon opens the state folder without a failure and counts again.
pub fn kill_at_random(daemon: DaemonBuilder, kills: u32, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut wait_up_to = |limit: Duration| std::thread::sleep(limit.mul_f64(random.f64()));
    let rocm = Rocm::selected();
    let builder = daemon.libraries([rocm.hsa()]).args(["--interval", "50ms"]);
    let mut load = Load::start(&rocm);
    load.tell("threads", 2);

    let start = Instant::now();
    let mut daemon = builder.clone().start();
    let start_up = start.elapsed();
    for kill in 0..kills {
        match kill % 3 {
            0 => wait_up_to(STOP),
            // It writes its histories as it stops.
            1 => {
                daemon.process.signal(libc::SIGTERM);
                wait_up_to(STOP / 4);
            }
            _ => {
                daemon.process.signal(libc::SIGTERM);
                assert!(daemon.process.wait().success(), "the daemon failed to stop");
                daemon.process = builder.spawn();
                wait_up_to(start_up);
            }
        }
        daemon.restart();

        let pid = load.process.pid();
        let metrics = daemon.wait_until("the next daemon to count", |metrics| {
            metrics.of("hipleak_acquired_total", pid, "hsa_signal") > Some(0)
        });
        let failures = metrics.count("hipleak_store_failures_total", &[]);
        assert_eq!(failures, Some(0), "after kill {kill}");
        daemon.status(&[]);
    }

    daemon.process.kill();
    load.tell("churn", 0);
    let before = load.made;
    wait_until("the traced threads to go on", || {
        load.tell("churn", 0);
        load.made > before
    });
    load.process.close_input();
    assert!(load.process.wait().success(), "the traced process failed");
}
