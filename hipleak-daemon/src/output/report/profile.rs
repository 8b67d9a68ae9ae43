//! A process's call sites as weighted stacks, which is what flame graphs and profile viewers take.

use std::collections::BTreeMap;

use crate::analysis::caller::{self, Role};
use crate::catalog::Resource;
use crate::model::{Frame, Gauge, Process, ResourceUse, Site};
use crate::text;

/// The sites of one resource, or of the process's own memory.
#[derive(Clone, Copy)]
pub struct Profile<'a> {
    resource: Option<Resource>,
    pub sites: &'a [Site],
    /// Whether the sites rank by their bytes.
    pub by_bytes: bool,
    total: u64,
}

impl<'a> Profile<'a> {
    pub fn of_resource(used: &'a ResourceUse) -> Self {
        let bytes = (used.outstanding_bytes).filter(|_| caller::ranks_by_bytes(used));
        Self {
            resource: Some(used.resource),
            sites: &used.sites,
            by_bytes: bytes.is_some(),
            total: bytes.unwrap_or(used.outstanding),
        }
    }

    /// Pages are sampled only while memory grows, so its sites share the rise and not the whole.
    pub fn of_memory(memory: &'a Gauge) -> Self {
        let level = memory.value as f64;
        let lowest = memory
            .history
            .iter()
            .map(|&(_, value)| value)
            .fold(level, f64::min);
        Self {
            resource: None,
            sites: &memory.sites,
            by_bytes: true,
            total: whole(level - lowest),
        }
    }

    /// Those that have sites, the caller's first.
    pub fn all(process: &'a Process) -> Vec<Self> {
        let mut all: Vec<_> = (process.resources.iter().map(Self::of_resource))
            .chain(process.footprint.memory.iter().map(Self::of_memory))
            .filter(|profile| !profile.sites.is_empty())
            .collect();
        let named = process.caller.as_ref().map(|caller| caller.resource);
        all.sort_by_key(|profile| Some(profile.resource) != named);
        all
    }

    pub fn name(self) -> &'static str {
        self.resource.map_or("new memory", Resource::name)
    }

    pub fn unit(self) -> &'static str {
        if self.by_bytes { "bytes" } else { "objects" }
    }

    /// What a site is estimated to hold, in that unit.
    pub fn held(self, site: &Site) -> u64 {
        whole(self.total as f64 * caller::share(site, self.by_bytes))
    }

    /// Folded stacks: a line for each, outermost frame first, with what it holds.
    pub fn folded(self) -> Vec<u8> {
        let mut stacks = BTreeMap::<_, u64>::new();
        for site in self.sites {
            let frames = frames(site)
                .into_iter()
                .rev()
                .map(|(frame, _)| label(frame).replace(';', ":"));
            let stack: Vec<_> = [format!("{} ({})", self.name(), self.unit())]
                .into_iter()
                .chain(frames)
                .collect();
            let total = stacks.entry(stack.join(";")).or_default();
            *total = total.saturating_add(self.held(site));
        }
        stacks
            .iter()
            .flat_map(|(stack, held)| format!("{stack} {held}\n").into_bytes())
            .collect()
    }
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "it saturates"
)]
fn whole(estimate: f64) -> u64 {
    estimate.round() as u64
}

/// A stack, innermost first. Python frames stand in for the interpreter's own.
pub fn frames(site: &Site) -> Vec<(&Frame, Role)> {
    let has_python = site.frames.iter().any(caller::is_python);
    (site.frames.iter().zip(caller::roles(&site.frames)))
        .filter(|&(_, role)| !(has_python && role == Role::Interpreter))
        .collect()
}

pub fn function(frame: &Frame) -> String {
    text::printable(match (&frame.function, frame.offset) {
        (Some(name), _) => name.clone(),
        (None, Some(offset)) => format!("{}+{offset:#x}", frame.module),
        (None, None) => frame.module.clone(),
    })
}

/// `handle (server.py:212)`.
pub fn label(frame: &Frame) -> String {
    let file = frame
        .file
        .as_deref()
        .and_then(|path| path.rsplit('/').next());
    match file.zip(frame.line) {
        Some((file, line)) => format!("{} ({}:{line})", function(frame), text::printable(file)),
        None => function(frame),
    }
}
