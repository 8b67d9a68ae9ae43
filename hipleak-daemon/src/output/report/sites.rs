//! Makes call sites readable.

use super::document::{Block, Span, fact, prose};
use crate::analysis::caller::{self, Activity};
pub(super) use crate::analysis::caller::{path, weight};
use crate::catalog::Resource;
use crate::model::{Frame, Process, ResourceUse, Site};
use crate::output::{columns, words};
use crate::text;

const MOST_SITES: usize = 5;
const SMALLEST_SHARE: f64 = 0.01;
/// C++ templates run to pages. The JSON has them whole.
const LONGEST_FUNCTION: usize = 120;
/// Longer names push their module to the right, and leave the others where they are.
const FUNCTION_COLUMN: usize = 36;

/// The sites that are worth reading, largest first.
pub fn largest(used: &ResourceUse) -> Vec<&Site> {
    let mut sites: Vec<_> = used.sites.iter().collect();
    sites.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
    let large = sites
        .iter()
        .filter(|site| weight(site) >= SMALLEST_SHARE)
        .count();
    sites.truncate(large.clamp(1, MOST_SITES));
    sites
}

pub fn percent(share: f64) -> String {
    let decimals = usize::from(share < 0.0095);
    format!("{:.decimals$}%", share * 100.0)
}

/// Whether all that a site still holds was made as the process started.
pub fn is_pool(site: &Site, process: &Process) -> bool {
    caller::activity(site, process) == Activity::StartupPool
}

/// The call sites of a resource, each with its stack.
pub fn blocks(used: &ResourceUse, process: &Process) -> Vec<Block<'static>> {
    let sites = largest(used);
    if sites.is_empty() {
        let none = "No call site is known: no sampled stack belongs to an outstanding object.";
        return vec![Block::Paragraph(vec![prose(none)])];
    }
    let mut blocks = Vec::new();
    for site in &sites {
        let words = vec![Span::Label("Call site"), prose(describe(site, process))];
        blocks.extend([
            Block::Paragraph(words),
            Block::Verbatim(stack(&site.frames)),
        ]);
    }
    if used.sites.len() > sites.len() {
        let rest = words::counted((used.sites.len() - sites.len()) as u64, "smaller call site");
        blocks.push(Block::Paragraph(fact(
            "Left to the JSON report",
            rest + ".",
        )));
    }
    blocks
}

fn describe(site: &Site, process: &Process) -> String {
    let kind = match caller::activity(site, process) {
        Activity::StartupPool => "A start-up pool: the",
        Activity::Adding => "Still adding objects: the",
        Activity::Idle => "The",
    };
    let bytes = (site.bytes_share).map_or_else(String::new, |share| {
        format!(" and {} of the bytes", percent(share))
    });
    format!(
        "{} of the objects{bytes}, from {}. {kind} newest is {} old.",
        percent(site.share),
        words::counted(site.samples.into(), "sample"),
        text::duration(site.newest_age_seconds.max(1.0)),
    )
}

/// The process's caller, as `98% of hip_event` and its path.
pub fn culprit(process: &Process) -> Option<(String, String)> {
    let caller = process.caller.as_ref()?;
    let made = caller.resource.map_or("new memory", Resource::name);
    let share = format!("{} of {made}", percent(caller.share));
    Some((share, caller.path.clone()))
}

/// One line a frame, innermost first. Unnamed neighbours in one module share theirs.
fn stack(frames: &[Frame]) -> Vec<String> {
    let unnamed_together =
        |a: &Frame, b: &Frame| a.function.is_none() && b.function.is_none() && a.module == b.module;
    let runs = frames
        .chunk_by(unnamed_together)
        .flat_map(|run| run.chunks(4));
    let lines: Vec<_> = runs
        .map(|run| {
            let function = match (&run[0].function, run.len()) {
                (Some(name), _) => columns::clip(&text::printable(name), LONGEST_FUNCTION),
                (None, 1) => "(unnamed)".to_owned(),
                (None, count) => format!("({count} unnamed)"),
            };
            let offsets: Vec<_> = run.iter().map(offset).collect();
            (function, format!("{}{}", run[0].module, offsets.join(" ")))
        })
        .collect();
    let widths = lines.iter().map(|(function, _)| columns::width(function));
    let column = widths.filter(|&width| width <= FUNCTION_COLUMN).max();
    let line = |(function, place): &(String, String)| {
        let padding = columns::padding(function, column.unwrap_or(0));
        format!("{function}{padding}  {place}")
    };
    lines.iter().map(line).collect()
}

fn offset(frame: &Frame) -> String {
    (frame.offset).map_or_else(String::new, |offset| format!("+{offset:#x}"))
}
