//! Small runs of the trials that `cargo xtask bench` makes at full size.

use hipleak_testbed::trials::{kill_at_random, soak};

use crate::support::daemon;

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn nothing_is_kept_of_processes_and_containers_that_have_ended() {
    let soak = soak(daemon(), 400, 4, || ());
    assert_eq!(soak.after.map_entries, 0);
    assert_eq!(soak.after.kernel, soak.fresh.kernel);
}

#[test]
#[ignore = "needs root; run cargo xtask test"]
fn a_daemon_killed_at_any_moment_harms_neither_the_process_nor_the_state_folder() {
    kill_at_random(daemon(), 3, 7);
}
