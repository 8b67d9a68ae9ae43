//! A stack in one line.

use crate::catalog::Runtime;
use crate::model::{Frame, Site};

/// C++ templates run to pages. The stack has them whole.
const LONGEST_NAME: usize = 48;

/// The two callers nearest the runtime, the call they made, and the acquire.
pub(crate) fn path(site: &Site) -> String {
    let frames = &site.frames;
    let in_runtime = |frame: &Frame| Runtime::of_library(&frame.module).is_some();
    let entry = frames.iter().rposition(in_runtime).unwrap_or(0);
    let name = |frame: &Frame| match (&frame.function, frame.offset) {
        (Some(name), _) => clip(name),
        (None, Some(offset)) => format!("{}+{offset:#x}", frame.module),
        (None, None) => frame.module.clone(),
    };
    let names: Vec<_> = (frames.iter().enumerate().rev())
        .filter(|&(depth, _)| depth == 0 || (entry..=entry + 2).contains(&depth))
        .map(|(_, frame)| name(frame))
        .collect();
    names.join(" → ")
}

fn clip(name: &str) -> String {
    if name.chars().count() <= LONGEST_NAME {
        return name.to_owned();
    }
    name.chars().take(LONGEST_NAME - 1).chain(['…']).collect()
}
