//! The objects that a runtime is known to keep for itself. Growth within these is no leak.

use super::{Resource, Runtime};

/// Major and minor.
pub(crate) type Release = (u32, u32);

/// The release of a version such as `7.2.53211` or `>=7.2`.
pub(crate) fn release(version: &str) -> Option<Release> {
    let mut numbers = version.trim_start_matches(">=").split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Objects that a runtime holds for each stream, up to a bound.
pub(crate) struct Pool {
    pub runtime: Runtime,
    /// The first release that keeps it.
    pub since: Release,
    pub resource: Resource,
    pub per_stream: u32,
    /// The start of the names of the calls that fill it.
    pub calls: &'static str,
}

/// Measured on HIP 6.4.3 and 7.2.4, on the null GPU.
pub(crate) const POOLS: &[Pool] = &[
    // A stream's ring of 64 signals makes a new one where an event still holds the old.
    Pool {
        runtime: Runtime::Hip,
        since: (6, 4),
        resource: Resource::HsaSignal,
        per_stream: 128,
        calls: "hip",
    },
    // A pageable copy keeps a signal until its batch is flushed, after DEBUG_CLR_MAX_BATCH_SIZE.
    Pool {
        runtime: Runtime::Hip,
        since: (7, 2),
        resource: Resource::HsaSignal,
        per_stream: 1000,
        calls: "hipMemcpy",
    },
];
