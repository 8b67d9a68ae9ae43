//! Says which layer the growth of a process comes from.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::caller::{self, Activity};
use super::thresholds::{LAYER, MATERIAL, MIN_BLOCKS, NEGLIGIBLE, PAGE_NOTICE};
use crate::catalog::{LeftOut, Resource, Runtime};
use crate::model::observation::Quantity;
use crate::model::{
    Attribution, Diagnosis, Finding, Frame, Layer, Limit, Note, Owner, Point, Process, ResourceUse,
    Rise, Site, State, Unit,
};

/// KFD's limit on the events of one process.
const KFD_EVENTS: u64 = 4096;

/// Draws from a process's resources its state, the layer, the caller and the notes.
pub fn conclude(process: &mut Process) {
    process.resources.sort_by_key(|used| Reverse(used.state));
    process.state = process
        .resources
        .first()
        .map(|worst| worst.state)
        .unwrap_or_default();
    process.diagnosis = attribute(process).map(|found| Diagnosis {
        layer: layer(&found),
        reason: Finding::Typed(found),
    });
    // A caller blames nobody, so growth that is too small for a layer has one too.
    let grows = process.state > State::Stable || process.diagnosis.is_some() || process.is_grave();
    process.caller = caller::of(process).filter(|_| grows);
    let signals = process
        .resources
        .iter()
        .filter(|used| used.resource == Resource::HsaSignal);
    let too_many = signals.filter(|used| used.outstanding > KFD_EVENTS);
    process.notes = too_many
        .map(|_| Finding::Typed(Note::OutOfKfdEvents))
        .collect();
}

/// Whether a resource's objects can account for a material share of an amount that grows. Once a
/// limit is pressing, only what it counts matters. Before that, a leak needs no amount.
pub fn can_account(used: &ResourceUse, process: &Process) -> bool {
    let pressing = process
        .death
        .as_ref()
        .map_or(process.critical, |death| death.limit);
    let rises = Quantity::ALL.into_iter().filter_map(|quantity| {
        let rise = process.footprint.gauge(quantity)?.rise?;
        let matters = match pressing {
            Some(limit) => limit.counts().contains(&quantity),
            None => used.state != State::Leaking && is_notable(Some(rise), quantity.unit()),
        };
        matters.then_some((quantity, rise))
    });
    let accounts = |(quantity, rise): (Quantity, Rise)| {
        let explained = match quantity.unit() {
            Unit::Bytes => memory_gained(used, rise.seconds),
            // An allocation may take a mapping, or a descriptor if it is shared.
            Unit::Objects if used.resource.has_bytes() => gained(&used.history, rise.seconds),
            Unit::Objects => 0.0,
        };
        explained >= MATERIAL * rise.gain
    };
    rises.map(accounts).reduce(|a, b| a || b).unwrap_or(true)
}

fn layer(found: &Attribution) -> Layer {
    match found {
        Attribution::Handles(..) | Attribution::HsaCalls(_) | Attribution::OpenFiles => {
            Layer::Application
        }
        Attribution::Beneath(..) | Attribution::RuntimeMemory(_) => Layer::Runtime,
        Attribution::UncountedCall(..) => Layer::Uncounted,
        Attribution::Driver { .. } => Layer::BelowRuntime,
        Attribution::Heap { .. } => Layer::Heap,
    }
}

fn attribute(process: &Process) -> Option<Attribution> {
    let is_suspect = |used: &&ResourceUse| {
        let grows =
            is_notable(used.rise, Unit::Objects) || is_notable(used.bytes_rise, Unit::Bytes);
        (used.state == State::Leaking || (used.state == State::Growing && grows))
            && can_account(used, process)
    };
    let (lower, upper): (Vec<_>, Vec<_>) =
        (process.resources.iter()).partition(|used| used.resource.runtime() == Runtime::Hsa);
    let Some(lower) = lower.into_iter().find(is_suspect) else {
        let kept = upper.into_iter().find(is_suspect);
        return kept
            .map(|upper| Attribution::Handles(upper.resource, None))
            .or_else(|| beyond_the_calls(process));
    };
    // Handles balance only if those that were kept meanwhile cannot matter beneath.
    let seconds = lower
        .rise
        .or(lower.bytes_rise)
        .map_or(f64::INFINITY, |rise| rise.seconds);
    let holds_them = |upper: &&ResourceUse| {
        // Allocations hold no signals, so a cache that is filling must not take the blame for them.
        let could = !upper.resource.has_bytes() || lower.resource != Resource::HsaSignal;
        let matters = memory_gained(upper, seconds) > NEGLIGIBLE * memory_gained(lower, seconds);
        let has_kept = upper.state != State::Stable || upper.released == 0;
        (could && matters && has_kept && gained(&upper.history, seconds) >= MIN_BLOCKS as f64)
            || (is_suspect(upper) && (could || upper.state >= lower.state))
    };
    if let Some(upper) = upper.into_iter().find(holds_them) {
        return Some(Attribution::Handles(upper.resource, Some(lower.resource)));
    }
    (growing_site(&lower.sites, process).and_then(uncounted)).or_else(|| {
        match maker(lower, process) {
            None => Some(Attribution::HsaCalls(lower.resource)),
            // Otherwise nothing says whether the handles above balance.
            Some(runtime) => (process.counted.contains(&runtime))
                .then_some(Attribution::Beneath(runtime, lower.resource)),
        }
    })
}

fn is_notable(rise: Option<Rise>, unit: Unit) -> bool {
    rise.is_some_and(|rise| rise.gain >= LAYER.gain(unit) && rise.new)
}

/// How far a history ends above its lowest point of the last `seconds`.
fn gained(history: &[Point], seconds: f64) -> f64 {
    let (now, latest) = history.last().copied().unwrap_or_default();
    let first = history
        .partition_point(|point| point.0 <= now - seconds)
        .saturating_sub(1);
    latest
        - history[first..]
            .iter()
            .fold(latest, |lowest, point| lowest.min(point.1))
}

/// The most memory that the objects gained in the last `seconds` can hold.
fn memory_gained(used: &ResourceUse, seconds: f64) -> f64 {
    gained(&used.history, seconds) * f64::from(used.resource.overhead_bytes())
        + gained(&used.bytes_history, seconds)
}

fn growing_site<'a>(sites: &'a [Site], process: &Process) -> Option<&'a Site> {
    let is_adding = |site: &&Site| caller::activity(site, process) == Activity::Adding;
    sites.iter().find(is_adding).or(sites.first())
}

/// Whether the growth comes from a call whose own objects are not counted. Nothing then says
/// whether the program releases them.
fn uncounted(site: &Site) -> Option<Attribution> {
    // The outermost, which the program called.
    let entry =
        (site.frames.iter().rev()).find(|frame| Runtime::of_library(&frame.module).is_some())?;
    let call = entry.function.as_deref()?;
    Some(Attribution::UncountedCall(
        call.to_owned(),
        LeftOut::of_call(call)?.what,
    ))
}

/// The runtime that makes these HSA objects, or `None` for the program itself.
fn maker(used: &ResourceUse, process: &Process) -> Option<Runtime> {
    let above_hsa = |frame: &Frame| match Runtime::of_library(&frame.module) {
        None if frame.module.starts_with("libamdocl") => Some(Runtime::OpenCl),
        runtime => runtime.filter(|&runtime| runtime != Runtime::Hsa),
    };
    match growing_site(&used.sites, process) {
        Some(site) => site.frames.iter().find_map(above_hsa),
        None => [Runtime::Hip, Runtime::OpenCl]
            .into_iter()
            .find(|&runtime| {
                process
                    .runtimes
                    .iter()
                    .any(|mapped| mapped.runtime == runtime)
            }),
    }
}

fn beyond_the_calls(process: &Process) -> Option<Attribution> {
    let pressing = process
        .death
        .as_ref()
        .map_or(process.critical, |death| death.limit);
    let soon = process
        .forecasts
        .iter()
        .filter(|next| next.seconds <= PAGE_NOTICE.seconds);
    let near: Vec<Limit> = soon.map(|next| next.limit).chain(process.warning).collect();
    let gauge = |quantity| process.footprint.gauge(quantity);
    let grows = |quantity: Quantity| {
        let (rise, counts) = (gauge(quantity).and_then(|it| it.rise), |limit: &Limit| {
            limit.counts().contains(&quantity)
        });
        rise.is_some()
            && pressing.as_ref().map_or_else(
                || near.iter().any(counts) || is_notable(rise, quantity.unit()),
                counts,
            )
    };
    let owner = |quantity| gauge(quantity).and_then(|it| it.owner);
    let counts_are_level = process
        .resources
        .iter()
        .all(|used| used.state == State::Stable);
    let site = caller::of_memory(process).filter(|_| grows(Quantity::Memory));
    if let Some(found) = site.and_then(uncounted) {
        return Some(found);
    }
    if let Some(entry) = site
        .and_then(caller::runtime_behind)
        .filter(|_| counts_are_level)
    {
        return Some(Attribution::RuntimeMemory(entry.to_owned()));
    }
    let is_drivers = |&it: &Quantity| {
        matches!(it, Quantity::Vram | Quantity::Gtt) || owner(it) == Some(Owner::Driver)
    };
    let quantities: Vec<_> = Quantity::ALL
        .into_iter()
        .filter(is_drivers)
        .filter(|&it| grows(it))
        .collect();
    if !quantities.is_empty() {
        let kinds = process
            .runtimes
            .iter()
            .flat_map(|mapped| mapped.runtime.left_out());
        let kinds: BTreeSet<_> = kinds
            .filter(|it| it.holds_driver_resources)
            .map(|it| it.what)
            .collect();
        Some(Attribution::Driver {
            quantities,
            counts_are_level,
            left_out: Vec::from_iter(kinds),
        })
    } else if grows(Quantity::Descriptors) && owner(Quantity::Descriptors) == Some(Owner::Program) {
        Some(Attribution::OpenFiles)
    } else {
        grows(Quantity::Memory).then_some(Attribution::Heap { counts_are_level })
    }
}
