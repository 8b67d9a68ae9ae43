//! Counts every failure of the store, and warns of few.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A full disk fails every write, and must not fill the journal too.
const QUIET: Duration = Duration::from_hours(1);

/// Each kind is warned of on its own, so that a damaged file does not hide a full disk.
#[derive(Clone, Copy)]
pub enum Kind {
    Reading,
    Writing,
}

#[derive(Default)]
pub struct Trouble {
    count: AtomicU64,
    warned_at: Mutex<[Option<Instant>; 2]>,
}

impl Trouble {
    pub fn report(&self, kind: Kind, what: Arguments) {
        self.count.fetch_add(1, Ordering::Relaxed);
        if self.is_due(kind, Instant::now()) {
            log::warn!("{what}. Monitoring goes on");
        } else {
            log::debug!("{what}");
        }
    }

    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }

    fn is_due(&self, kind: Kind, now: Instant) -> bool {
        let mut warned_at = self
            .warned_at
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let last = &mut warned_at[kind as usize];
        let due = last.is_none_or(|last| now - last >= QUIET);
        if due {
            *last = Some(now);
        }
        due
    }
}

#[test]
fn each_kind_warns_once_an_hour() {
    let (trouble, start) = (Trouble::default(), Instant::now());
    assert!(trouble.is_due(Kind::Writing, start));
    assert!(!trouble.is_due(Kind::Writing, start + QUIET / 2));
    assert!(trouble.is_due(Kind::Reading, start + QUIET / 2));
    assert!(trouble.is_due(Kind::Writing, start + QUIET));
}
