//! Waits for conditions. The limits only end a test that has failed, so they are generous.

use std::time::{Duration, Instant};

/// How long to wait for something that should take a moment: two minutes, or
/// `HIPLEAK_TEST_PATIENCE` seconds on a slow machine such as an emulated one.
pub fn patience() -> Duration {
    let seconds = std::env::var("HIPLEAK_TEST_PATIENCE").map_or(120, |text| {
        text.parse().expect("HIPLEAK_TEST_PATIENCE is in seconds")
    });
    Duration::from_secs(seconds)
}

/// Polls until `condition` gives a value. Panics, naming `what`, after [`patience`].
#[track_caller]
pub fn wait_for<T>(what: &str, condition: impl FnMut() -> Option<T>) -> T {
    wait_for_within(patience(), what, condition)
}

/// Polls until `condition` holds. Panics, naming `what`, after [`patience`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// [`wait_for`] with another limit.
#[track_caller]
pub fn wait_for_within<T>(
    limit: Duration,
    what: &str,
    mut condition: impl FnMut() -> Option<T>,
) -> T {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        if let Some(value) = condition() {
            return value;
        }
        assert!(waited < limit, "waited {limit:?} in vain for {what}");
        // Quick at first; long waits leave the processor to what they wait for.
        std::thread::sleep((waited / 4).clamp(Duration::from_millis(10), Duration::from_secs(1)));
    }
}
