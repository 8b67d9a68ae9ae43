use std::{
    fs,
    io::Read,
    path::Path,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

use super::*;
use crate::collect::elf::tests::{compile, damage};

/// `hsa_signal_create` prints what a return probe would see, and waits for its input to close.
const HSA: &str = r"
#include <string.h>
#include <unistd.h>
void hsa_signal_create(void) {
    unsigned long *frame = __builtin_frame_address(0);
    unsigned long record[3 + 256] = {frame[1], (unsigned long)(frame + 2), frame[0]};
    memcpy(record + 3, frame + 2, 2048);
    char byte;
    if (write(1, record, sizeof record) < 0 || read(0, &byte, 1) < 1) _exit(0);
}";

/// As in HIP 7: the export jumps to a function that has no symbol.
const HIP: &str = r"
void hsa_signal_create(void);
void exported_neighbour(void) {}
__attribute__((noinline)) static int record(void) { hsa_signal_create(); return 0; }
int hipEventRecord(void) { return record(); }";

const PROGRAM: &str = r"
#include <stdlib.h>
#define FRAME __attribute__((noinline)) int
int hipEventRecord(void);
void *volatile sink;
FRAME event_leak(void) { return hipEventRecord() + 1; }
FRAME realigned(int size) {
    _Alignas(64) char fixed[64];
    char variable[size];
    sink = fixed, sink = variable;
    int result = event_leak();
    sink = 0;
    return result;
}
FRAME recurse(int depth) { int result = depth ? recurse(depth - 1) : realigned(9); sink = 0; return result; }
int main(int count, char **arguments) {
    char room[2048]; /* so that the copy stays within the stack */
    sink = room;
    return recurse(atoi(arguments[count - 1])) + 1;
}";

/// A program that is stopped inside `hsa_signal_create`.
struct Traced {
    folder: TempDir,
    child: Child,
    stack: Stack,
}

impl Traced {
    fn start(flags: &[&str], depth: u32) -> Self {
        let folder = TempDir::new().unwrap();
        let build = |name, source, flags: &[&str]| {
            let common = ["-fomit-frame-pointer", "-Wl,-rpath,$ORIGIN", "-L."];
            compile(&folder, name, source, &[&common, flags].concat())
        };
        build("libhsa-runtime64.so", HSA, &["-shared", "-fPIC", "-s"]);
        let hip_flags = ["-shared", "-fPIC", "-s", "-lhsa-runtime64"];
        build("libamdhip64.so", HIP, &hip_flags);
        let program = build("a\nprogram", PROGRAM, &[flags, &["-lamdhip64"]].concat());
        let mut child = Command::new(program)
            .arg(depth.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut record = [0; 24 + 2048];
        let output = child.stdout.as_mut().unwrap();
        output.read_exact(&mut record).unwrap();
        let [ip, sp, bp] = [0, 1, 2].map(|i| u64::from_le_bytes(record.as_chunks().0[i]));
        let bytes = record[24..].into();
        let stack = Stack { ip, sp, bp, bytes };
        Self {
            folder,
            child,
            stack,
        }
    }

    fn name(&self, unwinder: &mut Unwinder) -> Option<Arc<[Frame]>> {
        let (pid, serial) = (self.child.id(), 0);
        let key = ProcessKey { pid, serial };
        unwinder.name(key, "hsa_signal_create", Runtime::Hsa, &self.stack)
    }

    fn frames(&self) -> Arc<[Frame]> {
        self.name(&mut unwinder()).unwrap()
    }

    fn end(&mut self) {
        self.child.wait().unwrap();
    }
}

impl Drop for Traced {
    fn drop(&mut self) {
        self.end();
    }
}

fn unwinder() -> Unwinder {
    Unwinder::new(Host::new("/proc".into(), "/sys".into(), "/".into()))
}

fn functions(frames: &[Frame]) -> Vec<&str> {
    let names = frames.iter().map(|frame| frame.function.as_deref());
    names.map(|name| name.unwrap_or("?")).collect()
}

#[test]
fn the_call_that_left_by_a_tail_jump_is_named_however_it_was_linked() {
    for flags in [
        &["-pie"][..],
        &["-no-pie", "-fno-pie"],
        &["-fno-plt"],
        &["-fcf-protection", "-Wl,-z,ibtplt,-z,now"],
    ] {
        let frames = Traced::start(flags, 0).frames();
        let expected = "hsa_signal_create ? hipEventRecord event_leak realigned recurse main";
        assert_eq!(functions(&frames)[..7].join(" "), expected, "{flags:?}");
        let modules: Vec<_> = frames[..4].iter().map(|frame| &frame.module).collect();
        let hip = "libamdhip64.so";
        assert_eq!(modules, ["libhsa-runtime64.so", hip, hip, "a\\nprogram"]);
        assert!(frames[..4].iter().all(|frame| frame.build_id.is_some()));
        assert!(frames[1].offset.is_some() && frames[2].offset.is_none());
    }
}

#[test]
fn a_stripped_programs_offsets_are_what_addr2line_takes() {
    let stripped = Traced::start(&["-no-pie", "-s"], 0).frames();
    assert_eq!(functions(&stripped)[2..5], ["hipEventRecord", "?", "?"]);
    let whole = Traced::start(&["-no-pie"], 0);
    let output = Command::new("addr2line")
        .arg("-fe")
        .arg(whole.folder.path().join("a\nprogram"))
        .arg(format!("{:x}", stripped[3].offset.unwrap()))
        .output()
        .unwrap();
    assert!(output.stdout.starts_with(b"event_leak\n"), "{output:?}");
}

#[test]
fn a_deep_stack_or_a_short_copy_keeps_its_innermost_frames() {
    let mut traced = Traced::start(&[], 100);
    let deep = traced.frames();
    assert_eq!(deep.len(), MAX_FRAMES);
    for size in (0..400).rev().step_by(7) {
        traced.stack.bytes = traced.stack.bytes[..size].into();
        let short = traced.frames();
        assert!(short.len() >= 2 && deep.starts_with(&short), "{size}");
    }
}

#[test]
fn an_address_in_no_file_ends_the_stack() {
    let mut traced = Traced::start(&[], 0);
    traced.stack.ip = 0;
    let frames = traced.frames();
    assert_eq!((frames.len(), &*frames[1].module), (2, "[unknown]"));
}

#[test]
fn equal_stacks_are_shared_and_nothing_is_held_once_idle() {
    let (mut traced, mut unwinder) = (Traced::start(&[], 0), unwinder());
    let first = traced.name(&mut unwinder).unwrap();
    let is_ours = |link: &Path| fs::read_link(link).is_ok_and(|to| to.starts_with(&traced.folder));
    let mut open = fs::read_dir("/proc/self/fd").unwrap().flatten();
    assert!(!open.any(|entry| is_ours(&entry.path())));

    traced.end();
    unwinder.trim();
    assert!(Arc::ptr_eq(&first, &traced.name(&mut unwinder).unwrap()));
    drop(first);
    unwinder.forget_before(Instant::now());
    assert!(unwinder.stacks.is_empty());
    assert_eq!(traced.name(&mut unwinder), None);
}

#[test]
fn damaged_files_and_stacks_cause_no_panic() {
    let mut traced = Traced::start(&[], 3);
    let (frames, stack) = (traced.frames(), traced.stack.clone());
    let sound = fs::read(traced.folder.path().join("a\nprogram")).unwrap();
    let copy = traced.folder.path().join("copy");
    let (mut random, mut unwinder) = (fastrand::Rng::with_seed(2), unwinder());
    let mut unwound = 0;
    for _ in 0..2000 {
        fs::write(&copy, damage(&sound, &mut random)).unwrap();
        let offset = frames[random.usize(3..6)].offset.unwrap();
        let location = Location::read(&fs::File::open(&copy).unwrap(), offset);
        if let Some(rule) = location.and_then(|location| location.rule) {
            unwound += usize::from(rule.caller(Registers::of(&stack), &stack).is_some());
        }
        traced.stack.bytes = damage(&stack.bytes[..400], &mut random).into();
        assert!(traced.name(&mut unwinder).unwrap().len() <= MAX_FRAMES);
    }
    assert!((100..2000).contains(&unwound), "{unwound}");
}
