//! Draws call sites as a flame graph, callers on top. It is nested boxes, so that the browser
//! fits the names to any screen without a script.

use maud::{Markup, html};

use super::profile::{self, Profile};
use super::sites::percent;
use crate::analysis::caller::{self, Role};
use crate::model::Site;

/// The innermost are kept. A report's stacks have the rest.
const MOST_FRAMES: usize = 40;
/// Less would be under a few pixels wide.
const SMALLEST_SHARE: f64 = 0.004;

struct Node {
    label: String,
    role: Role,
    share: f64,
    callees: Vec<Node>,
}

/// Nothing, where there is no site.
pub fn graph(profile: Profile) -> Markup {
    let mut roots = Vec::<Node>::new();
    for site in profile.sites {
        let share = caller::share(site, profile.by_bytes);
        let mut level = &mut roots;
        for (label, role) in outline(site).into_iter().rev() {
            let known = level.iter().position(|node| node.label == label);
            let index = known.unwrap_or_else(|| {
                level.push(Node {
                    label,
                    role,
                    share: 0.0,
                    callees: Vec::new(),
                });
                level.len() - 1
            });
            level[index].share += share;
            level = &mut level[index].callees;
        }
    }
    html! { @if !roots.is_empty() { figure.flame {
        figcaption {
            "Where the " (profile.unit()) " of " code { (profile.name()) } " were made, callers on top: "
            span.program { "the program" } " " span.library { "libraries" } " " span.system { "the runtime" }
        }
        (row(&roots, 1.0))
    } } }
}

/// A stack, innermost first, without plumbing and the insides of frameworks and runtimes.
fn outline(site: &Site) -> Vec<(String, Role)> {
    let mut frames = profile::frames(site);
    let mut depths = 0..;
    frames.retain(|&(_, role)| depths.next() == Some(0) || role != Role::Plumbing);
    let is_inside = |depth: usize| {
        let role = frames[depth].1;
        let around =
            [depth.wrapping_sub(1), depth + 1].map(|next| frames.get(next).map(|frame| frame.1));
        matches!(role, Role::Framework | Role::Runtime) && around == [Some(role); 2]
    };
    (0..frames.len())
        .filter(|&depth| !is_inside(depth))
        .map(|depth| (profile::label(frames[depth].0), frames[depth].1))
        .take(MOST_FRAMES)
        .collect()
}

fn row(nodes: &[Node], whole: f64) -> Markup {
    let mut nodes: Vec<_> = nodes
        .iter()
        .filter(|node| node.share >= SMALLEST_SHARE)
        .collect();
    nodes.sort_by(|a, b| b.share.total_cmp(&a.share));
    let class = |role| match role {
        Role::Program => "program",
        Role::Package | Role::Framework => "library",
        _ => "system",
    };
    html! { div.row { @for node in nodes {
        div style=(format!("width:{:.2}%", 100.0 * node.share / whole)) {
            // Focus unfolds a name that is cut short, since a finger cannot hover.
            span.(class(node.role)) tabindex="0" title={ (percent(node.share)) " " (node.label) } {
                @if percent(node.share) != percent(whole) { b { (percent(node.share)) } " " }
                (node.label)
            }
            @if !node.callees.is_empty() { (row(&node.callees, node.share)) }
        }
    } } }
}
