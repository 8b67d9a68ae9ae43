//! The daemon's front page. It is served on the TCP port, so it shows no stacks and no paths.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::caveats::{self, Audience, Topic};
use super::words::{self, Measure};
use super::{VERSION, columns, html, overview, plot, workload_name};
use crate::model::{Process, ResourceUse, Snapshot};
use crate::text;

// These keep the page small on any host. The worst come first, so they are the ones shown.
const MOST_PROCESSES: usize = 100;
const MOST_ROWS_EACH: usize = 4;
const MOST_CAVEATS: usize = 20;
const LONGEST_LINE: usize = 100;

/// One self-contained HTML page of the traced processes.
pub fn render(snapshot: &Snapshot) -> String {
    let headline = overview::headline(snapshot);
    let (blind, notes): (Vec<_>, Vec<_>) = caveats::list(snapshot, Audience::Network)
        .into_iter()
        .partition(|(topic, _)| *topic == Topic::Blind);
    let casualties = &snapshot.daemon.casualties;
    let body = html! {
        header { b { "hipleak" } a href="/metrics" { "Metrics" } a href="/health" { "Health" } }
        h1 { (headline) }
        (caveat_list(&blind))
        @if snapshot.processes.is_empty() {
            p.empty { (html::prose(&overview::why_empty(snapshot))) }
        } @else {
            (table(&snapshot.processes))
        }
        @if !casualties.is_empty() {
            h2 { "Recently ended" }
            ul { @for lost in casualties { li {
                b { (workload_name(&lost.comm, &lost.workload)) }
                ", pid " (lost.pid) ": " (overview::fate(lost, snapshot.taken_at))
            } } }
        }
        @if !notes.is_empty() { h2 { "Worth knowing" } (caveat_list(&notes)) }
        footer {
            "hipleak " (VERSION) ", as of " (words::time(snapshot.taken_at)) ". On the host, "
            code { "hipleak report PID" } " has the evidence and the call sites."
        }
    };
    html::document(&format!("hipleak: {headline}"), &body)
}

fn table(processes: &[Process]) -> Markup {
    let shown: Vec<_> = (processes.iter().take(MOST_PROCESSES))
        .map(|process| {
            let mut uses = overview::shown(process, processes.len());
            uses.truncate(MOST_ROWS_EACH);
            (process, uses)
        })
        .collect();
    html! {
        div.wide { table.processes {
            thead { tr {
                th { "Workload" } th { "State" } th { "Resource" } th.number { "Outstanding" }
                th { "History" } th.number { "Growth" } th.number { "Time left" }
            } }
            @for (process, uses) in &shown { (group(process, uses)) }
        } }
        @for line in overview::legend(shown.iter().flat_map(|(_, uses)| uses).copied()) {
            small { (line) }
        }
        @if processes.len() > shown.len() {
            small { (processes.len() - shown.len()) " more, none of them worse, are in the metrics." }
        }
    }
}

/// The rows of one process.
fn group(process: &Process, uses: &[&ResourceUse]) -> Markup {
    let releases: BTreeSet<_> = (process.runtimes.iter())
        .map(|mapped| words::release(mapped.runtime, &mapped.version).replacen(' ', "\u{a0}", 1))
        .collect();
    let details = [format!("pid {}", process.pid)]
        .into_iter()
        .chain(releases)
        .collect::<Vec<_>>();
    let span = uses.len().max(1);
    html! { tbody {
        tr {
            td.name rowspan=(span) {
                (columns::clip(&workload_name(&process.comm, &process.workload), LONGEST_LINE))
                small { (columns::clip(&details.join(" · "), LONGEST_LINE)) }
                @if let Some(found) = &process.diagnosis { small { "layer: " (words::layer(found.layer)) } }
            }
            @if let Some(first) = uses.first() {
                (cells(first))
            } @else {
                td { (html::badge(process.state)) } td.note colspan="4" { "no GPU objects yet" }
            }
            td.number.left rowspan=(span) {
                @if let Some(next) = process.forecasts.first() {
                    b { (text::duration(next.seconds)) } small { (words::limit(next.limit)) }
                }
            }
        }
        @for used in uses.iter().skip(1) { tr { (cells(used)) } }
    } }
}

fn cells(used: &ResourceUse) -> Markup {
    let measure = Measure::telling(used);
    html! {
        td title=(used.reason) { (html::badge(used.state)) }
        td { code { (used.resource) } }
        td.number { (measure.outstanding()) }
        td.history { (plot::thumbnail(measure, used.state).unwrap_or_default()) }
        td.number { (measure.rate()) }
    }
}

fn caveat_list(caveats: &[(Topic, String)]) -> Markup {
    html! { dl {
        @for (topic, words) in caveats.iter().take(MOST_CAVEATS) {
            dt.(topic.name()) { (topic.name()) } dd { (html::prose(words)) }
        }
        @if caveats.len() > MOST_CAVEATS {
            dt { "more" } dd { code { "hipleak status" } " has the rest." }
        }
    } }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::output::fixtures;

    #[test]
    fn page_shows_the_worst_first_and_what_blinds_hipleak() {
        let page = render(&fixtures::troubled_host());
        let at = |words| page.find(words).unwrap_or_else(|| panic!("no {words}"));
        assert!(at("could not be probed") < at("pid 48211"));
        assert!(at("pid 48211") < at("llama-server.service"));
        assert!(at("<polyline") < at("OOM-killed 12 min ago while leaking"));
        assert!(at("href=\"/metrics\"") < at("may be affected"));
    }

    #[test]
    fn page_gives_away_no_path_and_no_stack() {
        let page = render(&fixtures::troubled_host());
        for secret in ["/opt/", "/home/", ".so", "hipEventRecord"] {
            assert!(!page.contains(secret), "{secret} is on the page");
        }
    }

    #[test]
    fn hostile_names_stay_text() {
        let page = render(&fixtures::hostile_host());
        assert!(page.contains("&lt;script&gt;"));
        assert!(!page.contains("<script") && !page.contains("\" onload"));
    }

    #[test]
    fn an_empty_page_says_what_to_do() {
        let mut snapshot = Snapshot::default();
        assert!(render(&snapshot).contains("still starting"));
        snapshot.daemon.ready = true;
        assert!(render(&snapshot).contains("hipleak doctor"));
    }

    #[test]
    fn page_stays_small_on_a_crowded_host() {
        let page = render(&fixtures::crowded_host(500));
        assert!(page.contains("400 more"));
        assert!(page.len() < 512 << 10, "{} bytes", page.len());
    }
}
