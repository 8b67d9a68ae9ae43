//! Reports that do not describe their run.

use crate::analysis::thresholds::{GATE, MATERIAL};
use crate::model::{Check, Doubt, Finding, Outcome, Process, ResourceUse, Run, RunVerdict, Unit};
use crate::output::run::RESULT_NOTE;

/// What can be told of the run from a report of release 0.1, or of the daemon.
pub fn reconstruct(process: &Process) -> Run {
    let histories = process
        .resources
        .iter()
        .filter_map(|used| used.history.first());
    let start = histories.fold(process.observed_at, |start, first| start.min(first.0));
    let seconds = process.observed_at - start;
    let check = |used: &ResourceUse| {
        let bytes = used
            .bytes_growth_per_second
            .filter(|_| used.growth_per_second <= 0.0);
        // What the start made is no work.
        let warm = used
            .history
            .iter()
            .rfind(|point| point.0 <= start + MATERIAL * seconds);
        let acquired = used.acquired as f64 - warm.map_or(0.0, |point| point.1);
        Check {
            name: used.resource.name().to_owned(),
            state: used.state,
            reason: used.reason.clone(),
            unit: if bytes > Some(0.0) {
                Unit::Bytes
            } else {
                Unit::Objects
            },
            growth_per_second: bytes.unwrap_or(used.growth_per_second),
            smallest_leak_per_second: GATE.objects / seconds,
            acquired_per_second: acquired.max(0.0) / seconds.max(1.0),
            seconds_needed: None,
        }
    };
    let reason = process
        .notes
        .iter()
        .find_map(|note| Some(note.to_string().strip_prefix(RESULT_NOTE)?.to_owned()));
    let outcome = match reason
        .as_deref()
        .and_then(|reason| reason.split(':').next())
    {
        Some("clean") => Outcome::Clean,
        Some("leak") => Outcome::Leak,
        Some("inconclusive") => Outcome::Inconclusive,
        Some(_) => Outcome::Failed,
        None if process.resources.is_empty() => Outcome::Inconclusive,
        None => Outcome::Clean,
    };
    let calls = process
        .resources
        .iter()
        .map(|used| used.acquired.saturating_add(used.released));
    Run {
        outcome,
        reason: reason.map_or(
            Finding::Typed(RunVerdict::Inconclusive(Doubt::NoCalls)),
            Finding::Text,
        ),
        seconds,
        calls: calls.fold(0, u64::saturating_add),
        checks: process.resources.iter().map(check).collect(),
        ..Run::default()
    }
}
