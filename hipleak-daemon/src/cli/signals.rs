//! Receives signals through a descriptor, so that a loop can wait for them along with its work.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;

pub struct Signals {
    queue: OwnedFd,
    mask_before: libc::sigset_t,
}

pub struct Received {
    pub signal: Signal,
    /// Whether a terminal sent it, and so to the whole process group.
    pub from_terminal: bool,
}

impl Signals {
    /// Threads inherit the mask, so call this before any is started.
    pub fn catch(signals: &[Signal]) -> io::Result<Self> {
        let (mut set, mut mask_before) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: `sigemptyset` fills `set` before anything reads it, zeroes are a valid set, and
        // `signalfd` returns a new descriptor.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            for signal in signals {
                libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), mask_before.as_mut_ptr());
            match libc::signalfd(-1, set.as_ptr(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                ..0 => Err(io::Error::last_os_error()),
                fd => Ok(Self {
                    queue: OwnedFd::from_raw_fd(fd),
                    mask_before: mask_before.assume_init(),
                }),
            }
        }
    }

    /// The next signal that waits.
    pub fn take(&self) -> Option<Received> {
        // A `signalfd_siginfo` has 128 bytes, and begins with the number, an errno and the code.
        let mut info = [0_i32; 32];
        rustix::io::read(&self.queue, bytemuck::cast_slice_mut::<_, u8>(&mut info)).ok()?;
        Some(Received {
            signal: Signal::from_named_raw(info[0])?,
            from_terminal: info[2] == libc::SI_KERNEL,
        })
    }

    /// Lets a child receive its signals as usual.
    pub fn spare(&self, child: &mut Command) {
        let mask = self.mask_before;
        // SAFETY: `sigprocmask` is safe between fork and exec, and only reads the mask.
        unsafe {
            child.pre_exec(move || {
                libc::sigprocmask(libc::SIG_SETMASK, &raw const mask, std::ptr::null_mut());
                Ok(())
            });
        }
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}
