//! The limit on open files. Every perf link takes a descriptor, and a library can need hundreds.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The limit that hipleak was started with.
#[derive(Clone, Copy)]
pub struct FormerLimit(Rlimit);

/// Raises the limit as far as it goes.
pub fn raise_limit() -> FormerLimit {
    let former = getrlimit(Resource::Nofile);
    let raised = Rlimit {
        current: former.maximum,
        ..former
    };
    let _ = setrlimit(Resource::Nofile, raised);
    FormerLimit(former)
}

impl FormerLimit {
    /// Lets a child start with it, as a program that uses `select` must.
    pub fn hand_to(self, child: &mut Command) {
        // SAFETY: this makes one system call, which is safe between fork and exec.
        unsafe {
            child.pre_exec(move || Ok(setrlimit(Resource::Nofile, self.0)?));
        }
    }
}
