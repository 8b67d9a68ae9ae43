//! The daemon's front page. It shows no stacks and no paths, even where it links to the reports.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::caveats::{self, Audience, Topic};
use super::overview::{Notice, Row};
use super::{Severity, VERSION, columns, html, overview, plot, words, workload_name};
use crate::model::{Process, Snapshot};
use crate::text;

// These keep the page small on any host. The worst come first, so they are the ones shown.
const MOST_PROCESSES: usize = 100;
const MOST_URGENT: usize = 5;
const MOST_ROWS_EACH: usize = 4;
const MOST_CAVEATS: usize = 20;
const LONGEST_LINE: usize = 100;

/// One self-contained HTML page of the traced processes, with a link to each report if the port
/// serves those.
pub(crate) fn render(snapshot: &Snapshot, links: bool) -> String {
    let headline = overview::headline(snapshot);
    let (blind, notes): (Vec<_>, Vec<_>) = caveats::list(snapshot, Audience::Network)
        .into_iter()
        .partition(|(topic, _)| *topic == Topic::Blind);
    let ended = overview::ended(snapshot);
    let body = html! {
        header { b { "hipleak" } a href="metrics" { "Metrics" } a href="health" { "Health" } }
        @for urgent in overview::urgent(snapshot).iter().take(MOST_URGENT) {
            p.alarm role="alert" { (notice(urgent, links)) }
        }
        h1 { (headline) }
        (caveat_list(&blind))
        @if snapshot.processes.is_empty() {
            p.empty { (html::prose(&overview::why_empty(snapshot))) }
        } @else {
            (table(&snapshot.processes, links))
        }
        @if !ended.is_empty() {
            h2 { "Recently ended" }
            ul { @for end in ended.iter().take(MOST_PROCESSES) { li { (notice(end, links)) } } }
        }
        @if !notes.is_empty() { h2 { "Worth knowing" } (caveat_list(&notes)) }
        footer {
            "hipleak " (VERSION) ", as of " (words::time(snapshot.taken_at)) ". On the host, "
            code { "hipleak report PID" } " has the evidence and the call sites."
        }
    };
    html::document(&format!("hipleak: {headline}"), &body)
}

fn notice(notice: &Notice, links: bool) -> Markup {
    html! { b { (name(&notice.name, notice.pid, links)) } ", pid " (notice.pid) ": " strong { (notice.words) } }
}

/// Links are relative, so that they hold behind a proxy that adds a prefix.
fn name(name: &str, pid: u32, links: bool) -> Markup {
    let name = columns::clip(name, LONGEST_LINE);
    html! { @if links { a href={ "report/" (pid) } { (name) } } @else { (name) } }
}

fn table(processes: &[Process], links: bool) -> Markup {
    let (processes, idle) = overview::listed(processes);
    let shown: Vec<_> = (processes.iter().take(MOST_PROCESSES))
        .map(|&process| {
            let mut uses = overview::rows(process, processes.len());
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
            @for (process, uses) in &shown { (group(process, uses, links)) }
        } }
        @for line in overview::legend(shown.iter().flat_map(|(_, uses)| uses)) {
            small { (line) }
        }
        @if let Some(idle) = idle { small { (idle) } }
        @if processes.len() > shown.len() {
            small { (processes.len() - shown.len()) " more, none of them worse, are in the metrics." }
        }
    }
}

/// The rows of one process.
fn group(process: &Process, uses: &[Row], links: bool) -> Markup {
    let releases: BTreeSet<_> = (process.runtimes.iter())
        .map(|mapped| words::release(mapped.runtime, &mapped.version).replacen(' ', "\u{a0}", 1))
        .collect();
    let details = [format!("pid {}", process.pid)]
        .into_iter()
        .chain(releases)
        .collect::<Vec<_>>();
    let span = uses.len().max(1);
    html! { tbody.urgent[process.critical.is_some()] {
        tr {
            td.name rowspan=(span) {
                (name(&workload_name(&process.comm, &process.workload), process.pid, links))
                small { (columns::clip(&details.join(" · "), LONGEST_LINE)) }
                @if let Some(found) = &process.diagnosis { small { "layer: " (words::layer(found.layer)) } }
                @if let Some(deaths) = words::earlier_deaths(process) { small { (deaths) } }
            }
            @if let Some(first) = uses.first() {
                (cells(first))
            } @else {
                td { (html::badge(Severity::of(process))) }
                td.note colspan="4" { @if process.resources.is_empty() { "no GPU objects yet" } }
            }
            td.number.left rowspan=(span) {
                @if let Some(next) = words::next_limit(process) {
                    b { (text::duration(next.seconds)) } small { (words::limit(next.limit)) }
                }
            }
        }
        @for used in uses.iter().skip(1) { tr { (cells(used)) } }
    } }
}

fn cells(row: &Row) -> Markup {
    let measure = row.measure;
    html! {
        td title=[row.used.map(|used| &used.reason)] { (html::badge(row.severity)) }
        td { code { (row.name) } }
        td.number { (measure.outstanding()) }
        td.history { (plot::thumbnail(measure, row.state()).unwrap_or_default()) }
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
        let page = render(&fixtures::troubled_host(), false);
        let at = |words| page.find(words).unwrap_or_else(|| panic!("no {words}"));
        assert!(at("could not be probed") < at("pid 48211"));
        assert!(at("pid 48211") < at("llama-server.service"));
        assert!(at("<polyline") < at("OOM-killed 12 min ago while leaking"));
        assert!(at("href=\"metrics\"") < at("may be affected"));
    }

    #[test]
    fn what_is_about_to_die_is_told_before_all_else() {
        let page = render(&fixtures::urgent_host(), true);
        let at = |words| page.find(words).unwrap_or_else(|| panic!("no {words}"));
        assert!(at("runs out of VRAM in 29 s to 38 s") < at("could not be probed"));
        assert!(at("href=\"report/61002\"") < at("<table"));
        assert!(at("Recently ended") < at("href=\"report/60110\""));
    }

    #[test]
    fn page_gives_away_no_path_and_no_stack() {
        let page = render(&fixtures::urgent_host(), false);
        for secret in [
            "report/",
            "server.py",
            "/opt/",
            "/home/",
            ".so",
            "hipEventRecord",
        ] {
            assert!(!page.contains(secret), "{secret} is on the page");
        }
    }

    #[test]
    fn hostile_names_stay_text() {
        let page = render(&fixtures::hostile_host(), false);
        assert!(page.contains("&lt;script&gt;"));
        assert!(!page.contains("<script") && !page.contains("\" onload"));
    }

    #[test]
    fn an_empty_page_says_what_to_do() {
        let mut snapshot = Snapshot::default();
        assert!(render(&snapshot, false).contains("still starting"));
        snapshot.daemon.ready = true;
        assert!(render(&snapshot, false).contains("hipleak doctor"));
    }

    #[test]
    fn page_stays_small_on_a_crowded_host() {
        let page = render(&fixtures::crowded_host(500), false);
        assert!(page.contains("400 more"));
        assert!(page.len() < 512 << 10, "{} bytes", page.len());
    }
}
