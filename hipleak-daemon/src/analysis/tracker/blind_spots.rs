//! What hipleak could not see of one process. Reports add the inexact levels.

use std::collections::BTreeMap;

use super::process::Tracked;
use crate::catalog::Resource;
use crate::model::LibraryStatus;
use crate::model::observation::PauseCause;

pub fn of(process: &Tracked) -> Vec<String> {
    let mut spots: Vec<_> = pauses(process).collect();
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
    if let Some(failure) = process.pages.failure() {
        spots.push(format!("Its new pages could not be sampled: {failure}"));
    }
    for (resource, meter) in &process.meters {
        if meter
            .summary
            .as_ref()
            .is_some_and(|summary| summary.has_gaps)
        {
            spots.push(format!("Some samples of {resource} were dropped because the ring buffer was full; raise `--ring-size`"));
        }
    }
    spots.extend(process.footprint.blind_spot.clone());
    spots
}

fn pauses(process: &Tracked) -> impl Iterator<Item = String> {
    let mut families = BTreeMap::<_, Vec<_>>::new();
    for (family, pause) in &process.pauses {
        if pause.ongoing || pause.seconds > 0.0 {
            let key = (pause.cause, pause.ongoing);
            families.entry(key).or_default().push(family.name());
        }
    }
    families.into_iter().map(|((cause, ongoing), families)| {
        let (is, families) = (if ongoing { "is" } else { "was" }, families.join(", "));
        match cause {
            PauseCause::Budget => format!("The count of {families} {is} paused to keep `--overhead-budget`"),
            PauseCause::Debugger => format!("Counting {is} paused for a debugger or another tracer"),
            PauseCause::Neighbour => format!("The count of {families} {is} paused along with another process's, for lack of links of its own"),
            PauseCause::Rewrite => format!("Counting {is} paused for a writer of one of its libraries"),
        }
    })
}
