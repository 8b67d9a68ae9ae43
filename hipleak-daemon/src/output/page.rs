//! The daemon's front page. It is served on the TCP port, so it shows no stacks and no paths.

use super::caveats::{self, Audience, Topic};
use super::html::{self, escape};
use super::words::{self, Measure};
use super::{VERSION, columns, overview, plot, workload_name};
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
    let body = format!(
        "<header><b>hipleak</b><a href=\"/metrics\">Metrics</a><a href=\"/health\">Health</a>\
         </header>\n<h1>{headline}</h1>\n{}{}{}{}\
         <footer>hipleak {VERSION}, as of {}. On the host, <code>hipleak report PID</code> \
         has the evidence and the call sites.</footer>\n",
        caveat_list("", &blind),
        table(snapshot),
        casualties(snapshot),
        caveat_list("<h2>Worth knowing</h2>\n", &notes),
        words::time(snapshot.taken_at),
    );
    html::document(&format!("hipleak: {headline}"), &body)
}

fn table(snapshot: &Snapshot) -> String {
    let total = snapshot.processes.len();
    if total == 0 {
        let why = html::prose(&overview::why_empty(snapshot));
        return format!("<p class=\"empty\">{why}</p>\n");
    }
    let (mut groups, mut listed) = (String::new(), Vec::new());
    for process in snapshot.processes.iter().take(MOST_PROCESSES) {
        let mut uses = overview::shown(process, total);
        uses.truncate(MOST_ROWS_EACH);
        groups += &group(process, &uses);
        listed.extend(uses);
    }
    let mut small_print = overview::legend(listed.into_iter());
    if total > MOST_PROCESSES {
        let more = total - MOST_PROCESSES;
        small_print.push(format!(
            "{more} more, none of them worse, are in the metrics."
        ));
    }
    format!(
        "<div class=\"wide\"><table class=\"processes\">\n\
         <thead><tr><th>Workload</th><th>State</th><th>Resource</th>\
         <th class=\"number\">Outstanding</th><th>History</th><th class=\"number\">Growth</th>\
         <th class=\"number\">Time left</th></tr></thead>\n{groups}</table></div>\n\
         <small>{}</small>\n",
        small_print.join("<br>"),
    )
}

/// The rows of one process.
fn group(process: &Process, uses: &[&ResourceUse]) -> String {
    let mut rows: Vec<_> = uses.iter().map(|used| cells(used)).collect();
    if rows.is_empty() {
        let state = html::badge(process.state);
        rows.push(format!(
            "<td>{state}</td><td class=\"note\" colspan=\"4\">no GPU objects yet</td>"
        ));
    }
    let mut details = vec![format!("pid {}", process.pid)];
    for mapped in &process.runtimes {
        let release = words::release(mapped.runtime, &mapped.version);
        details.push(release.replacen(' ', "\u{a0}", 1));
    }
    details[1..].sort();
    details.dedup();
    let layer = process
        .diagnosis
        .as_ref()
        .map_or_else(String::new, |found| {
            format!("<small>layer: {}</small>", words::layer(found.layer))
        });
    let left = process.forecasts.first().map_or_else(String::new, |next| {
        let (left, limit) = (text::duration(next.seconds), words::limit(next.limit));
        format!("<b>{left}</b><small>{limit}</small>")
    });
    let (name, span) = (workload_name(&process.comm, &process.workload), rows.len());
    rows[0] = format!(
        "<td class=\"name\" rowspan=\"{span}\">{}<small>{}</small>{layer}</td>{}\
         <td class=\"number left\" rowspan=\"{span}\">{left}</td>",
        escape(&columns::clip(&name, LONGEST_LINE)),
        escape(&columns::clip(&details.join(" · "), LONGEST_LINE)),
        rows[0],
    );
    format!("<tbody><tr>{}</tr></tbody>\n", rows.join("</tr>\n<tr>"))
}

fn cells(used: &ResourceUse) -> String {
    let measure = Measure::telling(used);
    format!(
        "<td title=\"{}\">{}</td><td><code>{}</code></td><td class=\"number\">{}</td>\
         <td class=\"history\">{}</td><td class=\"number\">{}</td>",
        escape(&used.reason),
        html::badge(used.state),
        used.resource,
        measure.outstanding(),
        plot::thumbnail(measure, used.state),
        measure.rate(),
    )
}

fn casualties(snapshot: &Snapshot) -> String {
    let casualties = &snapshot.daemon.casualties;
    if casualties.is_empty() {
        return String::new();
    }
    let items: Vec<_> = casualties
        .iter()
        .map(|lost| {
            let name = escape(&workload_name(&lost.comm, &lost.workload));
            let fate = overview::fate(lost, snapshot.taken_at);
            format!("<li><b>{name}</b>, pid {}: {fate}</li>\n", lost.pid)
        })
        .collect();
    format!("<h2>Recently ended</h2>\n<ul>\n{}</ul>\n", items.concat())
}

fn caveat_list(heading: &str, caveats: &[(Topic, String)]) -> String {
    if caveats.is_empty() {
        return String::new();
    }
    let mut items: Vec<_> = (caveats.iter().take(MOST_CAVEATS))
        .map(|(topic, words)| {
            let (topic, words) = (topic.name(), html::prose(words));
            format!("<dt class=\"{topic}\">{topic}</dt><dd>{words}</dd>\n")
        })
        .collect();
    if caveats.len() > MOST_CAVEATS {
        items.push("<dt>more</dt><dd><code>hipleak status</code> has the rest.</dd>\n".to_owned());
    }
    format!("{heading}<dl>\n{}</dl>\n", items.concat())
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
