//! Lets a thread sleep until a descriptor is readable, a time has come or another thread calls.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

/// Waits until one of `sources` is readable, and says so; or until `deadline`. It may return early.
pub fn wait<'a>(sources: impl IntoIterator<Item = BorrowedFd<'a>>, deadline: Instant) -> bool {
    let mut polled: Vec<_> = sources
        .into_iter()
        .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
        .collect();
    let timeout = deadline
        .saturating_duration_since(Instant::now())
        .try_into()
        .ok();
    poll(&mut polled, timeout.as_ref()).is_ok_and(|ready| ready > 0)
}

/// Wakes the thread that waits on it.
pub struct Waker(OwnedFd);

impl Waker {
    /// One that has not been triggered.
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(
            0,
            EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
        )?))
    }

    /// Ends the current or the next wait.
    pub fn wake(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Like [`wait`], but [`Self::wake`] ends it too.
    pub fn wait<'a>(&'a self, others: impl IntoIterator<Item = BorrowedFd<'a>>, deadline: Instant) {
        wait(others.into_iter().chain([self.0.as_fd()]), deadline);
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}
