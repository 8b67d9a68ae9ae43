//! A child process that cannot outlive its test.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use super::namespace::Namespace;
use super::wait::{patience, wait_for_within, wait_until};
use crate::command::show;

/// A child whose output is kept. Dropping it kills it, and shows that output if the test failed.
///
/// It is also killed when the thread that started it ends, so an aborted run leaves nothing.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    pid: u32,
    stdout: Capture,
    stderr: Capture,
    bytes_taken: usize,
    /// A namespace cannot end before its processes are reaped, so it is dropped after them.
    namespace: Option<Namespace>,
}

impl Process {
    /// Starts `command` with all three standard streams on pipes. Panics if it cannot.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with(command, Command::spawn)
    }

    #[track_caller]
    pub(super) fn spawn_with(
        command: &mut Command,
        spawn: impl FnOnce(&mut Command) -> io::Result<Child>,
    ) -> Self {
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe {
            command.pre_exec(|| check(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL)));
        }
        command.stdin(Stdio::piped());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let name = show(command);
        let mut child = match spawn(command) {
            Ok(child) => child,
            Err(error) => panic!("cannot start `{name}`: {error}"),
        };
        Self {
            name,
            pid: child.id(),
            stdout: Capture::start(child.stdout.take().expect("piped")),
            stderr: Capture::start(child.stderr.take().expect("piped")),
            child,
            bytes_taken: 0,
            namespace: None,
        }
    }

    pub(super) fn joined(mut self, namespace: Namespace, pid: u32) -> Self {
        (self.namespace, self.pid) = (Some(namespace), pid);
        self
    }

    /// Its id as a daemon beside it reports it: inside its [`Namespace`], if it has one.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Its id in the test's own `/proc`.
    pub fn host_pid(&self) -> u32 {
        self.child.id()
    }

    /// All its standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.since(0)
    }

    /// All its standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.since(0)
    }

    /// Writes a line to its standard input.
    #[track_caller]
    pub fn send(&mut self, line: &str) {
        let stdin = self.child.stdin.as_mut().expect("its input is open");
        if let Err(error) = stdin.write_all(format!("{line}\n").as_bytes()) {
            panic!("cannot send {line:?} to `{}`: {error}", self.name);
        }
    }

    /// Closes its standard input.
    pub fn close_input(&mut self) {
        self.child.stdin = None;
    }

    /// Waits for the next line of standard output that starts with `prefix`, skipping others.
    #[track_caller]
    pub fn wait_for_line(&mut self, prefix: &str) -> String {
        self.wait_for_line_within(patience(), prefix)
    }

    /// The same with another limit.
    #[track_caller]
    pub fn wait_for_line_within(&mut self, limit: Duration, prefix: &str) -> String {
        let what = format!("a line {prefix:?} from `{}`", self.name);
        wait_for_within(limit, &what, || {
            let closed = self.stdout.reader.is_finished();
            for line in self.stdout.since(self.bytes_taken).split_inclusive('\n') {
                self.bytes_taken += line.len();
                if line.starts_with(prefix) {
                    return Some(line.trim_end().to_owned());
                }
            }
            assert!(!closed, "the output ended without {what}");
            None
        })
    }

    /// Whether it has not ended. A stopped process has not.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Sends a signal, such as `libc::SIGTERM`, unless it has ended.
    pub fn signal(&mut self, signal: i32) {
        if self.is_running() {
            // SAFETY: no memory is involved. The child is not reaped, so the id is still its own.
            unsafe { libc::kill(self.child.id().cast_signed(), signal) };
        }
    }

    /// `kill -9`; returns when it is gone.
    pub fn kill(&mut self) {
        self.signal(libc::SIGKILL);
        self.child.wait().expect("a child can be waited for");
    }

    /// Waits for its end and the end of its output.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.wait_within(patience())
    }

    /// The same with another limit.
    #[track_caller]
    pub fn wait_within(&mut self, limit: Duration) -> ExitStatus {
        let what = format!("the end of `{}`", self.name);
        let status = wait_for_within(limit, &what, || self.child.try_wait().ok()?);
        wait_until(&what, || {
            self.stdout.reader.is_finished() && self.stderr.reader.is_finished()
        });
        status
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let ended = self.child.try_wait().ok().flatten();
            let state = ended.map_or("running".into(), |status| status.to_string());
            eprintln!("---- pid {} ({state}): {}", self.pid, self.name);
            for text in [self.stdout(), self.stderr()] {
                for line in text.lines().skip(text.lines().count().saturating_sub(60)) {
                    eprintln!("{line}");
                }
            }
        }
        self.kill();
    }
}

/// The number after `key=` in a line such as `end create=12 live=3`. Panics if there is none.
#[track_caller]
pub fn field(line: &str, key: &str) -> u64 {
    let mut words = line.split_whitespace();
    let value = words.find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok());
    value.unwrap_or_else(|| panic!("no number {key} in {line:?}"))
}

pub(super) fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// The whole lines that have come out of a pipe.
#[derive(Debug)]
struct Capture {
    text: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn start(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::new(Mutex::new(String::new()));
        let sink = Arc::clone(&text);
        let reader = std::thread::spawn(move || {
            for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
                let mut text = sink.lock().expect("no holder panics");
                text.push_str(&String::from_utf8_lossy(&line));
                text.push('\n');
            }
        });
        Self { text, reader }
    }

    fn since(&self, offset: usize) -> String {
        self.text.lock().expect("no holder panics")[offset..].to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_answers_and_ends_with_its_guard() {
        let mut cat = Process::spawn(&mut Command::new("cat"));
        cat.send("skipped");
        cat.send("end live=3");
        assert_eq!(field(&cat.wait_for_line("end"), "live"), 3);
        let entry = format!("/proc/{}", cat.pid());
        drop(cat);
        assert!(!std::path::Path::new(&entry).exists());
    }
}
