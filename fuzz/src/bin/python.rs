//! The memory of a Python process: its frames are walked as a probe does, and then named.
#![no_main]

use hipleak_common::{Memory, PythonStack, Scratch};
use hipleak_daemon::collect::python::{Function, VERSIONS};
use hipleak_fuzz::assert_one_line;

/// Where the input is, and its thread's descriptor.
const THREAD: u64 = 0x1_0000;

struct Image<'a>(&'a [u8]);

impl Memory for Image<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> i64 {
        let start = usize::try_from(address.wrapping_sub(THREAD)).unwrap();
        let found = self.0.get(start..).and_then(|rest| rest.get(..bytes.len()));
        match found {
            Some(found) => bytes.copy_from_slice(found),
            None => bytes.fill(0),
        }
        -i64::from(found.is_none())
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (memory, mut stack) = (Image(input), <PythonStack as bytemuck::Zeroable>::zeroed());
    let layouts = |index| Some(&VERSIONS.get(index as usize)?.layout);
    stack.capture(&memory, THREAD, u64::MAX, layouts, &mut Scratch::default());
    let fitted = VERSIONS
        .iter()
        .find(|it| u64::from(it.layout.minor) == stack.minor);
    for &frame in &stack.frames[..usize::try_from(stack.depth).unwrap()] {
        let function = Function::read(&memory, *fitted.unwrap(), frame);
        if let Some(named) = function.and_then(|function| function.frame(frame)) {
            assert_one_line(&named.function.unwrap());
            assert_one_line(&named.file.unwrap());
            assert_ne!(named.line, Some(0));
        }
    }
});
