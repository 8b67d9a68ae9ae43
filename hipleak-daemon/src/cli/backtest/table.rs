//! The outcome of a backtest, for people.

use std::collections::BTreeMap;
use std::iter;

use super::Outcome;
use super::replay::Judged;
use super::reply::Labels;
use crate::output::columns::{clip, padding, width};
use crate::output::time;
use crate::text::{count, printable};

/// The labels that have a column of their own.
const LABELS: [&str; 4] = ["instance", "pid", "comm", "resource"];
const METRIC_NAME: &str = "__name__";
/// One long label does not widen every row. JSON has it in full.
const WIDEST: usize = 48;

/// A heading, and a cell for each series.
type Column = (String, Vec<Option<String>>);

/// A row for each series, earliest leak first, then what was left out.
pub fn render(outcome: &Outcome) -> String {
    let mut series: Vec<&Judged> = outcome.series.iter().collect();
    series.sort_by_key(|judged| judged.first_leaking_at.unwrap_or(u64::MAX));
    let mut lines = align(columns(&series));

    let leaks = series.iter().filter_map(|s| s.first_leaking_at).count();
    lines.push(format!(
        "\n{leaks} of {} series called leaking.",
        series.len()
    ));
    let ignored: usize = series.iter().map(|judged| judged.ignored_samples).sum();
    if ignored > 0 {
        let ignored = count(ignored as f64);
        lines.push(format!(
            "Samples ignored as NaN, infinite or repeated: {ignored}."
        ));
    }
    let mut skipped = BTreeMap::<_, usize>::new();
    for series in &outcome.skipped {
        let name = label(&series.labels, METRIC_NAME);
        *skipped.entry((name, series.reason)).or_default() += 1;
    }
    for ((name, reason), times) in skipped {
        let name = name.unwrap_or_else(|| "no name".to_owned());
        lines.push(format!("Skipped {times} series ({name}): {reason}."));
    }
    for warning in &outcome.warnings {
        lines.push(format!("The server warned: {warning}"));
    }
    lines.join("\n") + "\n"
}

fn label(labels: &Labels, name: &str) -> Option<String> {
    labels.get(name).map(printable)
}

fn columns(series: &[&Judged]) -> Vec<Column> {
    let column = |heading: &str, cell: &dyn Fn(&Judged) -> Option<String>| -> Column {
        (
            heading.to_uppercase(),
            series.iter().map(|judged| cell(judged)).collect(),
        )
    };
    let identity = LABELS.map(|name| column(name, &|judged| label(&judged.labels, name)));
    let others = column("other labels", &distinctions(series));
    let verdict = [
        column("unit", &|judged| Some(judged.unit.name().to_owned())),
        column("first leaking", &|judged| {
            Some(time(judged.first_leaking_at? as f64))
        }),
        column("growth", &|judged| {
            (judged.growth_per_second > 0.0).then(|| judged.unit.rate(judged.growth_per_second))
        }),
        column("at the end", &|judged| {
            Some(judged.final_state.name().to_owned())
        }),
    ];
    let used = |(_, cells): &Column| cells.iter().any(Option::is_some);
    let labels = identity.into_iter().chain([others]).filter(used);
    labels.chain(verdict).collect()
}

/// Gives the labels that tell a series from those that would look the same in the table.
fn distinctions<'a>(series: &[&'a Judged]) -> impl Fn(&Judged) -> Option<String> + use<'a> {
    let look = |judged: &Judged| {
        (
            LABELS.map(|name| label(&judged.labels, name)),
            judged.unit.name(),
        )
    };
    let mut shared = BTreeMap::new();
    for judged in series {
        let all = || judged.labels.iter().collect::<Vec<_>>();
        let labels = shared.entry(look(judged)).or_insert_with(all);
        labels.retain(|&(name, value)| judged.labels.get(name) == Some(value));
    }
    move |judged| {
        let shared = &shared[&look(judged)];
        let own = judged
            .labels
            .iter()
            .filter(|label| shared.binary_search(label).is_err());
        let own: Vec<_> = own.map(|(name, value)| format!("{name}={value}")).collect();
        (!own.is_empty()).then(|| printable(own.join(",")))
    }
}

fn align(columns: Vec<Column>) -> Vec<String> {
    let mut lines = Vec::new();
    for (heading, cells) in columns {
        let cells = cells
            .into_iter()
            .map(|cell| clip(cell.as_deref().unwrap_or("-"), WIDEST));
        let cells: Vec<String> = iter::once(heading).chain(cells).collect();
        let widest = cells.iter().map(|cell| width(cell)).max().unwrap_or(0);
        lines.resize(cells.len(), String::new());
        for (line, cell) in iter::zip(&mut lines, cells) {
            let padding = padding(&cell, widest + 2);
            line.extend([cell, padding]);
        }
    }
    lines
        .iter()
        .map(|line| line.trim_end().to_owned())
        .collect()
}
