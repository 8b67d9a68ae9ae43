//! Says which layer the growth of a process comes from.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::caller::{self, Activity};
use crate::catalog::{LeftOut, Resource, Runtime};
use crate::model::observation::Quantity;
use crate::model::{Diagnosis, Frame, Layer, Limit, Point, Process, ResourceUse, Site, State};

/// Healthy caches of kernels, graphs and buffers gain less than this once they are warm.
const MANY_OBJECTS: f64 = 250.0;
const MANY_BYTES: f64 = 32.0 * 1024.0 * 1024.0;
/// Any growth matters that reaches a limit within so many seconds.
const SOON: f64 = 4.0 * 3600.0;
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
    process.diagnosis = diagnose(process);
    // A caller blames nobody, so growth that is too small for a layer has one too.
    let grows = process.state > State::Stable || process.diagnosis.is_some() || process.is_grave();
    process.caller = caller::of(process).filter(|_| grows);
    process.notes = notes(&process.resources);
}

fn diagnose(process: &Process) -> Option<Diagnosis> {
    let resources = &process.resources;
    let in_hsa = |used: &&ResourceUse| used.resource.runtime() == Runtime::Hsa;
    let rising = || resources.iter().filter(|used| is_suspect(used));
    let lower = rising().find(in_hsa);
    // Allocations hold no signals, so a cache that is filling must not take the blame for them.
    let is_bystander = |upper: &ResourceUse| {
        upper.resource.has_bytes()
            && lower.is_some_and(|lower| {
                lower.resource == Resource::HsaSignal && lower.state > upper.state
            })
    };
    let upper = rising().find(|used| !in_hsa(used) && !is_bystander(used));
    let (layer, reason) = match (upper, lower) {
        (Some(upper), Some(lower)) => (
            Layer::Application,
            format!(
                "{} grows along with {}, so the program keeps its handles.",
                upper.resource, lower.resource
            ),
        ),
        (Some(upper), None) => (
            Layer::Application,
            format!(
                "The program acquires more of {} than it releases.",
                upper.resource
            ),
        ),
        (None, Some(lower))
            if let Some(found) = growing_site(&lower.sites, process).and_then(uncounted) =>
        {
            found
        }
        (None, Some(lower)) => match maker(lower, process) {
            None => (
                Layer::Application,
                format!(
                    "The program calls HSA itself, and acquires more of {} than it releases.",
                    lower.resource
                ),
            ),
            Some(runtime) if process.counted.contains(&runtime) => (
                Layer::Runtime,
                format!(
                    "The program's {} handles balance while {} grows beneath them.",
                    runtime.title(),
                    lower.resource
                ),
            ),
            // Nothing says whether the handles above balance.
            Some(_) => return None,
        },
        (None, None) => beyond_the_calls(process)?,
    };
    Some(Diagnosis { layer, reason })
}

/// Whether a resource leaks, or grows by more than a healthy process's caches do.
fn is_suspect(used: &ResourceUse) -> bool {
    let grows = used.state == State::Growing;
    used.state == State::Leaking
        || (grows && late_gain(&used.history) >= MANY_OBJECTS)
        || (grows && late_gain(&used.bytes_history) >= MANY_BYTES)
}

/// What a history gained in its second half, by when most warm-ups are over.
fn late_gain(history: &[Point]) -> f64 {
    let [(from, _), .., (until, latest)] = *history else {
        return 0.0;
    };
    let late = history.iter().filter(|(at, _)| *at >= from.midpoint(until));
    latest - late.fold(latest, |lowest, &(_, value)| lowest.min(value))
}

fn growing_site<'a>(sites: &'a [Site], process: &Process) -> Option<&'a Site> {
    let is_adding = |site: &&Site| caller::activity(site, process) == Activity::Adding;
    sites.iter().find(is_adding).or(sites.first())
}

/// Whether the growth comes from a call whose own objects are not counted. Nothing then says
/// whether the program releases them.
fn uncounted(site: &Site) -> Option<(Layer, String)> {
    // The outermost, which the program called.
    let entry =
        (site.frames.iter().rev()).find(|frame| Runtime::of_library(&frame.module).is_some())?;
    let call = entry.function.as_deref()?;
    let kind = LeftOut::of_call(call)?.what;
    let reason = format!(
        "The growth comes from {call}. hipleak does not count {kind}, so check that the program releases them."
    );
    Some((Layer::Uncounted, reason))
}

/// A sentence on what the process's runtimes may hold in the driver without a counted call.
fn left_out_of_driver(process: &Process) -> String {
    let kinds: BTreeSet<_> = (process.runtimes.iter())
        .flat_map(|mapped| mapped.runtime.left_out())
        .filter(|kind| kind.holds_driver_resources)
        .map(|kind| kind.what)
        .collect();
    if kinds.is_empty() {
        return String::new();
    }
    let kinds = Vec::from_iter(kinds).join(", ");
    format!(" Objects that hipleak does not count could explain that: {kinds}.")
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

fn beyond_the_calls(process: &Process) -> Option<(Layer, String)> {
    let footprint = &process.footprint;
    let soon = process
        .forecasts
        .iter()
        .filter(|next| next.seconds <= SOON)
        .map(|next| next.limit);
    let near: Vec<_> = soon
        .chain(process.critical)
        .chain(process.death.iter().filter_map(|death| death.limit))
        .collect();
    let grows = |quantity: Quantity| {
        footprint.gauge(quantity).is_some_and(|gauge| {
            let many = if quantity.is_in_bytes() {
                MANY_BYTES
            } else {
                MANY_OBJECTS
            };
            // A small process may matter long before it has gained that much.
            let enough = (gauge.value as f64 / 4.0).clamp(many / 8.0, many);
            gauge.growth_per_second > 0.0
                && (late_gain(&gauge.history) >= enough
                    || near.iter().any(|limit| limit.counts().contains(&quantity)))
        })
    };
    let below = [
        (Quantity::Vram, "the driver's VRAM grows"),
        (Quantity::Gtt, "the driver's GTT grows"),
        (Quantity::Descriptors, "descriptors pile up"),
        (Quantity::Mappings, "mappings pile up"),
    ];
    let is_level = process
        .resources
        .iter()
        .all(|used| used.state == State::Stable);
    let site = caller::of_memory(process).filter(|_| grows(Quantity::Memory));
    if let Some(found) = site.and_then(uncounted) {
        return Some(found);
    }
    if let Some(entry) = site.and_then(caller::runtime_behind).filter(|_| is_level) {
        let reason = format!(
            "Every counted call balances, yet the runtime's own memory grows under `{entry}`."
        );
        return Some((Layer::Runtime, reason));
    }
    // Memory comes in mappings, so those are no finding of their own until they run short.
    let explains_mappings = site.is_some() && !near.contains(&Limit::Mappings);
    let found: Vec<_> = below
        .into_iter()
        .filter(|&(quantity, _)| quantity != Quantity::Mappings || !explains_mappings)
        .filter(|&(quantity, _)| grows(quantity))
        .map(|(_, words)| words)
        .collect();
    if !found.is_empty() {
        let calls = if is_level {
            "Every counted call balances"
        } else {
            "The counted calls hardly grow"
        };
        return Some((
            Layer::BelowRuntime,
            format!(
                "{calls}, yet {}.{}",
                found.join(" and "),
                left_out_of_driver(process)
            ),
        ));
    }
    let reason = if is_level {
        "Memory grows while every GPU resource is level, so this is no GPU leak."
    } else {
        "Memory grows by far more than any count of GPU objects."
    };
    grows(Quantity::Memory).then(|| (Layer::Heap, reason.to_owned()))
}

/// Findings that are worth a sentence of their own.
fn notes(resources: &[ResourceUse]) -> Vec<String> {
    let past_limit =
        |used: &ResourceUse| used.resource == Resource::HsaSignal && used.outstanding > KFD_EVENTS;
    let note = "The driver has only 4,096 events for a process's signals. Past that no call fails, but waits on newer signals spin a core.";
    resources
        .iter()
        .any(past_limit)
        .then(|| note.to_owned())
        .into_iter()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::tracker::Meter;
    use crate::model::{Footprint, Gauge, RuntimeInfo};

    fn leaking(resource: Resource, callers: &[&str]) -> ResourceUse {
        let frame = |module: &&str| Frame {
            module: (*module).to_owned(),
            ..Frame::default()
        };
        let frames = ["libhsa-runtime64.so.1"]
            .iter()
            .chain(callers)
            .map(frame)
            .collect();
        let sites = vec![Site {
            share: 1.0,
            bytes_share: None,
            samples: 9,
            newest_age_seconds: 1.0,
            frames,
        }];
        ResourceUse {
            state: State::Leaking,
            outstanding: 5000,
            sites,
            ..Meter::new(resource).describe(0.0)
        }
    }

    fn layer(resources: &[ResourceUse], footprint: &Footprint) -> Option<Layer> {
        let process = Process {
            resources: resources.to_vec(),
            footprint: footprint.clone(),
            counted: Runtime::ALL.into(),
            observed_at: 200.0,
            ..Process::default()
        };
        diagnose(&process).map(|diagnosis| diagnosis.layer)
    }

    #[test]
    fn signals_are_the_runtimes_only_if_it_made_them_and_its_handles_are_seen_to_balance() {
        let (by_hip, flat) = (
            leaking(Resource::HsaSignal, &["libamdhip64.so.5", "server"]),
            Footprint::default(),
        );
        assert_eq!(
            layer(&[by_hip.clone(), leaking(Resource::HipEvent, &[])], &flat),
            Some(Layer::Application)
        );
        assert_eq!(
            layer(&[leaking(Resource::HsaSignal, &["server"])], &flat),
            Some(Layer::Application)
        );
        let alone = [by_hip];
        assert_eq!(layer(&alone, &flat), Some(Layer::Runtime));
        let uncounted = Process {
            resources: alone.into(),
            counted: [Runtime::Hsa].into(),
            ..Process::default()
        };
        assert_eq!(diagnose(&uncounted), None);
    }

    #[test]
    fn memory_that_only_grows_does_not_explain_a_leak_of_signals() {
        let cache = ResourceUse {
            state: State::Growing,
            bytes_history: vec![(0.0, 0.0), (100.0, 1e8), (200.0, 2e8)],
            ..leaking(Resource::HipDeviceMemory, &[])
        };
        let signals = leaking(Resource::HsaSignal, &["libamdhip64.so.7", "server"]);
        assert_eq!(
            layer(&[signals, cache], &Footprint::default()),
            Some(Layer::Runtime)
        );
    }

    #[test]
    fn growth_that_no_call_explains_is_below_the_runtime_or_plain_heap() {
        let growing = Some(Gauge {
            growth_per_second: 1e6,
            history: vec![(0.0, 0.0), (100.0, 1e8), (200.0, 2e8)],
            ..Gauge::default()
        });
        let heap = Footprint {
            memory: growing.clone(),
            ..Footprint::default()
        };
        assert_eq!(layer(&[], &heap), Some(Layer::Heap));
        assert_eq!(
            layer(
                &[],
                &Footprint {
                    gtt: growing,
                    ..heap
                }
            ),
            Some(Layer::BelowRuntime)
        );
        assert_eq!(layer(&[], &Footprint::default()), None);
    }

    #[test]
    fn growth_that_an_uncounted_object_could_explain_is_neither_blamed_nor_cleared() {
        let by = |call: &str| {
            let mut used = leaking(Resource::HsaMemory, &["libamdhip64.so.7", "server"]);
            let mut frames = used.sites[0].frames.to_vec();
            frames[1].function = Some(call.to_owned());
            (used.sites[0].frames, used.sites[0].samples) = (frames.into(), 100);
            used
        };
        let growing = |used: ResourceUse| Gauge {
            growth_per_second: 1e6,
            history: vec![(0.0, 0.0), (100.0, 1e8), (200.0, 2e8)],
            sites: used.sites,
            ..Gauge::default()
        };
        for (call, beneath, in_memory) in [
            ("hipLinkCreate", Layer::Uncounted, Layer::Uncounted),
            ("hipMemcpy", Layer::Runtime, Layer::Heap),
        ] {
            assert_eq!(layer(&[by(call)], &Footprint::default()), Some(beneath));
            let footprint = Footprint {
                memory: Some(growing(by(call))),
                ..Footprint::default()
            };
            assert_eq!(layer(&[], &footprint), Some(in_memory));
        }

        let mut process = Process::default();
        process.footprint.vram = Some(growing(by("none")));
        process.runtimes.push(RuntimeInfo {
            runtime: Runtime::Cuda,
            version: String::new(),
            path: String::new(),
            build_id: None,
            advisories: Vec::new(),
        });
        let reason = diagnose(&process).unwrap().reason;
        assert!(reason.contains("could explain that: contexts,"), "{reason}");
    }

    #[test]
    fn signals_past_the_drivers_events_get_a_note_even_at_a_level_count() {
        let past = ResourceUse {
            state: State::Stable,
            ..leaking(Resource::HsaSignal, &[])
        };
        assert!(
            notes(&[ResourceUse {
                outstanding: 4000,
                ..past.clone()
            }])
            .is_empty()
        );
        assert!(notes(&[past])[0].contains("spin a core"));
    }
}
