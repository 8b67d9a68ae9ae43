//! The outcome of a backtest, for people.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use unicode_width::UnicodeWidthStr;

use super::Outcome;
use super::replay::Judged;
use super::reply::Labels;
use crate::text::{count, printable};
use crate::verdict::Unit;

const HEADER: [&str; 8] = [
    "INSTANCE",
    "PID",
    "COMM",
    "RESOURCE",
    "UNIT",
    "FIRST LEAKING",
    "GROWTH",
    "AT THE END",
];

/// A row for each series, earliest leak first, then what was left out.
pub fn render(outcome: &Outcome) -> String {
    let mut series: Vec<&Judged> = outcome.series.iter().collect();
    series.sort_by_key(|judged| judged.first_leaking_at.unwrap_or(u64::MAX));
    let mut rows = vec![HEADER.map(String::from)];
    rows.extend(series.iter().copied().map(row));
    let mut lines = align(&rows);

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
        let name = label(&series.labels, "__name__");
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

fn row(judged: &Judged) -> [String; HEADER.len()] {
    let unit = match judged.unit {
        Unit::Objects => "objects",
        Unit::Bytes => "bytes",
    };
    let time = |at| humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(at));
    let growth = judged.growth_per_second;
    [
        label(&judged.labels, "instance"),
        label(&judged.labels, "pid"),
        label(&judged.labels, "comm"),
        label(&judged.labels, "resource"),
        Some(unit.to_owned()),
        judged.first_leaking_at.map(|at| time(at).to_string()),
        (growth > 0.0).then(|| judged.unit.rate(growth)),
        Some(judged.final_state.name().to_owned()),
    ]
    .map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
}

fn align(rows: &[[String; HEADER.len()]]) -> Vec<String> {
    /// One long label does not widen every row.
    const WIDEST: usize = 40;
    let widths: [usize; HEADER.len()] = std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].width());
        widths.max().unwrap_or(0).min(WIDEST)
    });
    let line = |row: &[String; HEADER.len()]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| {
            cell.clone() + &" ".repeat(width.saturating_sub(cell.width()) + 2)
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
