//! One thread for each device with work to do, so that a file system that hangs stops only itself.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Jobs beyond this many on one lane are refused.
const LONGEST_QUEUE: usize = 1 << 14;

type Job = Box<dyn FnOnce() + Send>;
type Queues = HashMap<u64, VecDeque<Job>>;

/// A device has a queue exactly while it has a thread.
#[derive(Clone, Default)]
pub struct Lanes(Arc<Mutex<Queues>>);

impl Lanes {
    /// Runs `job` after the device's earlier ones. Returns false if there is no room for it.
    pub fn submit(&self, device: u64, job: impl FnOnce() + Send + 'static) -> bool {
        let mut queues = self.queues();
        if !queues.contains_key(&device) {
            let lanes = self.clone();
            // A panic over one file must not leave the device with a queue and no thread.
            let run = |job| drop(catch_unwind(AssertUnwindSafe(job)));
            let work = move || std::iter::from_fn(|| lanes.next(device)).for_each(run);
            if std::thread::Builder::new()
                .name("lane".into())
                .spawn(work)
                .is_err()
            {
                return false;
            }
        }
        let queue = queues.entry(device).or_default();
        let has_room = queue.len() < LONGEST_QUEUE;
        if has_room {
            queue.push_back(Box::new(job));
        }
        has_room
    }

    pub fn are_idle(&self) -> bool {
        self.queues().is_empty()
    }

    fn next(&self, device: u64) -> Option<Job> {
        let mut queues = self.queues();
        let job = queues.get_mut(&device)?.pop_front();
        if job.is_none() {
            queues.remove(&device);
        }
        job
    }

    fn queues(&self) -> MutexGuard<'_, Queues> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_stuck_device_holds_up_only_its_own_jobs() {
        let lanes = Lanes::default();
        let (unstick, stuck) = mpsc::channel();
        let (done, finished) = mpsc::channel();
        lanes.submit(1, move || stuck.recv().unwrap());
        for device in [1, 2] {
            let done = done.clone();
            lanes.submit(device, move || done.send(device).unwrap());
        }
        assert_eq!(finished.recv(), Ok(2));
        assert!(!lanes.are_idle());
        unstick.send(()).unwrap();
        assert_eq!(finished.recv(), Ok(1));
    }

    #[test]
    fn a_device_is_served_after_a_job_has_panicked() {
        let lanes = Lanes::default();
        let (done, finished) = mpsc::channel();
        lanes.submit(1, || panic!("on purpose"));
        lanes.submit(1, move || done.send(()).unwrap());
        assert_eq!(finished.recv(), Ok(()));
    }
}
