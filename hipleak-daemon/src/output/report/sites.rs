//! Makes call sites readable.

use std::cmp::Reverse;

use super::document::{Block, Span, fact, prose};
use crate::catalog::Runtime;
use crate::model::{Frame, Layer, Process, ResourceUse, Site, State};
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

/// A site's share of the objects or of the bytes, whichever is larger.
pub fn weight(site: &Site) -> f64 {
    site.share.max(site.bytes_share.unwrap_or(0.0))
}

pub fn percent(share: f64) -> String {
    let decimals = usize::from(share < 0.0095);
    format!("{:.decimals$}%", share * 100.0)
}

/// Whether all that a site still holds was made as the process started.
pub fn is_pool(site: &Site, process: &Process) -> bool {
    let life = process.observed_at - process.started_at;
    life - site.newest_age_seconds < (life / 4.0).min(900.0)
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
    let life = process.observed_at - process.started_at;
    let kind = if is_pool(site, process) {
        "A start-up pool: the"
    } else if site.newest_age_seconds <= (life / 10.0).clamp(5.0, 3600.0) {
        "Still adding objects: the"
    } else {
        "The"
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

/// The one site to name for a process that grows, as `98% of hip_event` and its [`path`].
///
/// Where the program keeps handles, the call that made those is the one to fix.
pub fn culprit(process: &Process) -> Option<(String, String)> {
    let layer = process.diagnosis.as_ref().map(|found| found.layer);
    let growing = process
        .resources
        .iter()
        .filter(|used| used.state != State::Stable);
    let used = growing.min_by_key(|used| {
        let in_hsa = used.resource.runtime() == Runtime::Hsa;
        (
            Reverse(used.state),
            in_hsa == (layer == Some(Layer::Application)),
        )
    })?;
    let site = largest(used)
        .into_iter()
        .find(|site| !is_pool(site, process))?;
    Some((
        format!("{} of {}", percent(weight(site)), used.resource),
        path(site),
    ))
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

/// A stack in one line: the two callers nearest the runtime, the call they made, and the acquire.
pub fn path(site: &Site) -> String {
    let frames = &site.frames;
    let in_runtime = |frame: &Frame| Runtime::of_library(&frame.module).is_some();
    let entry = frames.iter().rposition(in_runtime).unwrap_or(0);
    let name = |frame: &Frame| match &frame.function {
        Some(name) => columns::clip(&text::printable(name), 48),
        None => format!("{}{}", frame.module, offset(frame)),
    };
    let names: Vec<_> = (frames.iter().enumerate().rev())
        .filter(|&(depth, _)| depth == 0 || (entry..=entry + 2).contains(&depth))
        .map(|(_, frame)| name(frame))
        .collect();
    names.join(" → ")
}
