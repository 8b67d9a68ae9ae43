//! What hipleak could not see of one process. Reports add the inexact levels and the pauses.

use super::process::Tracked;
use crate::catalog::Resource;
use crate::model::LibraryStatus;

pub fn of(process: &Tracked) -> Vec<String> {
    let mut spots = Vec::new();
    for facts in &process.libraries {
        if facts.status != LibraryStatus::Attached {
            spots.push(format!(
                "Calls to {} are not counted: {}",
                facts.info.path,
                facts.reason.as_deref().unwrap_or("it is not probed")
            ));
        }
        spots.extend(
            facts
                .disabled
                .iter()
                .map(|(resource, reason)| format!("{resource} is not counted: {reason}")),
        );
    }
    if process.meters.values().any(|meter| meter.carried.is_some()) {
        spots.push("hipleak was restarted, and carried the counts and call sites over. Calls in between were missed".to_owned());
    } else if process.late {
        spots.push("The process had loaded a runtime before the probes were in place, so objects from before then have no call site".to_owned());
    }
    if let Some(failure) = process
        .scans
        .failure
        .as_ref()
        .filter(|_| process.meters.contains_key(&Resource::HsaSignal))
    {
        spots.push(format!(
            "Signals that the probes missed could not be counted: {failure}"
        ));
    }
    if process.calls.as_ref().is_some_and(|calls| calls.guessed) {
        spots
            .push("Calls were counted on entry, which gives no sizes and no call sites".to_owned());
    }
    spots.extend(
        process
            .calls
            .iter()
            .filter_map(|calls| calls.no_python_frames.clone()),
    );
    for (resource, meter) in &process.meters {
        if meter
            .summary
            .as_ref()
            .is_some_and(|summary| summary.has_gaps)
        {
            spots.push(format!("Some samples of {resource} were dropped because the ring buffer was full; raise `--ring-size`"));
        }
    }
    spots
}
