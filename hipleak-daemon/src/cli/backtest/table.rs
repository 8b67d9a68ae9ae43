//! The outcome of a backtest, for people. Rows are made twice, so that none need be kept.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};

use super::outcome::{Alerted, Judged, Outcome};
use super::spool::Labels;
use crate::output::columns::{clip, padding, width};
use crate::output::time;
use crate::text::{count, printable};

/// The labels that have a column of their own.
const LABELS: [&str; 4] = ["instance", "pid", "comm", "resource"];
/// One long label does not widen every row. JSON has it in full.
const WIDEST: usize = 48;

type Row = Vec<Option<String>>;

/// A row for each series, earliest leak first, then for each process with an alert, then what was
/// left out.
pub fn write(out: &mut impl Write, outcome: &Outcome) -> io::Result<()> {
    let mut series: Vec<&Judged> = outcome.series.iter().collect();
    series.sort_by_key(|judged| judged.first_leaking_at.unwrap_or(u64::MAX));
    let distinctions = distinctions(&series)?;
    let verdict = ["unit", "first leaking", "growth", "at the end"];
    let headings = [&LABELS[..], &["other labels"], &verdict].concat();
    align(out, &headings, verdict.len(), &series, |judged| {
        let labels = judged.labels.get()?;
        let rate = judged.growth_per_second;
        let cells = [
            distinctions(judged, &labels),
            Some(judged.unit.name().to_owned()),
            moment(judged.first_leaking_at),
            (rate > 0.0).then(|| judged.unit.rate(rate)),
            Some(judged.final_state.name().to_owned()),
        ];
        Ok(identity(&labels).into_iter().chain(cells).collect())
    })?;
    let leaks = series.iter().filter_map(|s| s.first_leaking_at).count();
    writeln!(out, "{leaks} of {} series called leaking.", series.len())?;
    left_out(out, outcome)?;

    let first = |process: &Alerted| {
        let times = [
            process.alerts.first_warning_at,
            process.alerts.first_critical_at,
        ];
        times.into_iter().flatten().min()
    };
    let mut alerted: Vec<_> = outcome
        .processes
        .iter()
        .filter(|p| first(p).is_some())
        .collect();
    alerted.sort_by_key(|process| first(process));
    writeln!(out)?;
    let headings = [&LABELS[..], &["first warning", "first page"]].concat();
    align(
        out,
        &headings,
        2,
        &alerted,
        |Alerted { labels, alerts, .. }| {
            let times = [alerts.first_warning_at, alerts.first_critical_at].map(moment);
            Ok(identity(&labels.get()?).into_iter().chain(times).collect())
        },
    )?;
    let (alerted, all) = (alerted.len(), outcome.processes.len());
    writeln!(
        out,
        "The shipped rules would have alerted on {alerted} of {all} processes."
    )
}

fn left_out(out: &mut impl Write, outcome: &Outcome) -> io::Result<()> {
    let ignored: usize = outcome
        .series
        .iter()
        .map(|judged| judged.ignored_samples)
        .sum();
    if ignored > 0 {
        let ignored = count(ignored as f64);
        writeln!(
            out,
            "Samples ignored as NaN, infinite or repeated: {ignored}."
        )?;
    }
    let mut skipped = BTreeMap::<_, usize>::new();
    for series in &outcome.skipped {
        let name = series.labels.get()?.remove("__name__");
        let name = name.map_or_else(
            || "no name".to_owned(),
            |name| clip(&printable(name), 2 * WIDEST),
        );
        *skipped.entry((name, series.reason)).or_default() += 1;
    }
    for ((name, reason), times) in skipped {
        writeln!(out, "Skipped {times} series ({name}): {reason}.")?;
    }
    for warning in &outcome.warnings {
        writeln!(out, "The server warned: {warning}")?;
    }
    outcome
        .notes
        .iter()
        .try_for_each(|note| writeln!(out, "{note}"))
}

fn identity(labels: &Labels) -> [Option<String>; 4] {
    LABELS.map(|name| labels.get(name).map(printable))
}

fn moment(at: Option<u64>) -> Option<String> {
    Some(time(at? as f64))
}

/// Gives the labels that tell a series from those that would look the same in the table.
fn distinctions(
    series: &[&Judged],
) -> io::Result<impl Fn(&Judged, &Labels) -> Option<String> + use<>> {
    let hasher = RandomState::new();
    let look = |hasher: &RandomState, judged: &Judged, labels: &Labels| {
        hasher.hash_one((identity(labels), judged.unit.name()))
    };
    // The hashes of the labels that all series of one look have.
    let mut shared = HashMap::new();
    for judged in series {
        let labels = judged.labels.get()?;
        let own: Vec<_> = labels.iter().map(|label| hasher.hash_one(label)).collect();
        let all = shared
            .entry(look(&hasher, judged, &labels))
            .or_insert_with(|| own.clone());
        all.retain(|label| own.contains(label));
    }
    Ok(move |judged: &Judged, labels: &Labels| {
        let shared: &Vec<u64> = &shared[&look(&hasher, judged, labels)];
        let own = labels
            .iter()
            .filter(|&label| !shared.contains(&hasher.hash_one(label)));
        let own: Vec<_> = own.map(|(name, value)| format!("{name}={value}")).collect();
        (!own.is_empty()).then(|| printable(own.join(",")))
    })
}

/// Writes a table and an empty line, if there are any `things`. Only the last `fixed` columns are
/// shown when they are empty.
fn align<T>(
    out: &mut impl Write,
    headings: &[&str],
    fixed: usize,
    things: &[&T],
    row: impl Fn(&T) -> io::Result<Row>,
) -> io::Result<()> {
    if things.is_empty() {
        return Ok(());
    }
    let mut widths: Vec<_> = (headings.iter().enumerate())
        .map(|(column, heading)| (column + fixed >= headings.len()).then_some(heading.len()))
        .collect();
    for thing in things {
        for ((widest, cell), heading) in widths.iter_mut().zip(row(thing)?).zip(headings) {
            *widest =
                (*widest).max(cell.map(|cell| width(&clip(&cell, WIDEST)).max(heading.len())));
        }
    }
    let mut line = |cells: Row| {
        let shown = cells.into_iter().zip(&widths).filter_map(|(cell, widest)| {
            let cell = clip(cell.as_deref().unwrap_or("-"), WIDEST);
            Some(padding(&cell, (*widest)? + 2)).map(|padding| cell + &padding)
        });
        writeln!(out, "{}", shown.collect::<String>().trim_end())
    };
    line(
        headings
            .iter()
            .map(|heading| Some(heading.to_uppercase()))
            .collect(),
    )?;
    things.iter().try_for_each(|thing| line(row(thing)?))?;
    line(Vec::new())
}
