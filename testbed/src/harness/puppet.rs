//! Drives `programs/rocm/puppet.c`, which lists its commands.

use std::fmt::Write;
use std::path::Path;

use super::namespace::Namespace;
use super::process::{Process, field};
use crate::Rocm;

/// A program that loads runtimes and makes calls when it is told to.
#[derive(Debug)]
pub struct Puppet {
    /// Its process.
    pub process: Process,
    answer: String,
}

impl Puppet {
    /// Starts one, which has loaded no runtime yet.
    #[track_caller]
    pub fn start(rocm: &Rocm) -> Self {
        Self::of(Process::spawn(&mut rocm.command("puppet")))
    }

    /// The same in a namespace.
    #[track_caller]
    pub fn inside(namespace: &Namespace, rocm: &Rocm) -> Self {
        Self::of(namespace.spawn(&mut rocm.command("puppet")))
    }

    /// Takes over one that was started in some other way.
    #[track_caller]
    pub fn of(mut process: Process) -> Self {
        let answer = process.wait_for_line("ok");
        Self { process, answer }
    }

    /// Gives a command, such as `create 100`, and waits until it is done.
    #[track_caller]
    pub fn tell(&mut self, command: &str) -> &mut Self {
        self.process.send(command);
        self.answer = self.process.wait_for_line("ok");
        self
    }

    /// Loads a library. Later commands call that file.
    #[track_caller]
    pub fn load(&mut self, library: impl AsRef<Path>) -> &mut Self {
        self.tell(&format!("load {}", library.as_ref().display()))
    }

    /// Changes its process name.
    #[track_caller]
    pub fn rename(&mut self, name: impl AsRef<[u8]>) -> &mut Self {
        let mut command = String::from("name ");
        for byte in name.as_ref() {
            write!(command, "{byte:02x}").expect("a string takes any text");
        }
        self.tell(&command)
    }

    /// The id of the process that answered last, as a daemon beside it reports it.
    pub fn pid(&self) -> u32 {
        u32::try_from(field(&self.answer, "pid")).expect("ids are small")
    }

    /// The signals that this process has made and destroyed, by its own count.
    pub fn totals(&self) -> (u64, u64) {
        let total = |key| field(&self.answer, key);
        (total("made"), total("destroyed"))
    }
}
