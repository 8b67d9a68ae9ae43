//! The changes that wait for the disk. A newer change to a file replaces the older one.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::shelf::{Change, MOST_REPORTS};

/// Room to write every report that can be kept, and to remove as many.
pub const CAPACITY: usize = 2 * MOST_REPORTS;

#[derive(Default)]
struct Waiting {
    changes: VecDeque<(String, Change)>,
    closed: bool,
}

#[derive(Default)]
pub struct Queue {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

impl Queue {
    /// Never waits for the disk. A full queue gives up its least change, and returns that name.
    pub fn push(&self, name: String, change: Change) -> Option<String> {
        let changes = &mut self.lock().changes;
        match changes.iter_mut().find(|(waiting, _)| *waiting == name) {
            Some((_, older)) => *older = change,
            None => changes.push_back((name, change)),
        }
        self.changed.notify_one();
        if changes.len() <= CAPACITY {
            return None;
        }
        let worth = |&index: &usize| match changes[index].1 {
            Change::Remove => 0.0,
            Change::Report(worth, _) => worth,
            Change::History(_) => f64::INFINITY,
        };
        let least = (0..changes.len()).min_by(|a, b| worth(a).total_cmp(&worth(b)))?;
        changes.remove(least).map(|(name, _)| name)
    }

    /// Waits for the next change. `None` once the queue is closed and empty.
    pub fn pop(&self) -> Option<(String, Change)> {
        let idle = |waiting: &mut Waiting| waiting.changes.is_empty() && !waiting.closed;
        let waiting = self.changed.wait_while(self.lock(), idle);
        waiting
            .unwrap_or_else(PoisonError::into_inner)
            .changes
            .pop_front()
    }

    /// Also puts the history first, since there may not be time for everything.
    pub fn close(&self) {
        let mut waiting = self.lock();
        waiting.closed = true;
        let changes = waiting.changes.make_contiguous();
        changes.sort_by_key(|(_, change)| !matches!(change, Change::History(_)));
        self.changed.notify_one();
    }

    fn lock(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
