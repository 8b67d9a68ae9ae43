//! Says which layer the growth of a process comes from.

use std::cmp::Reverse;

use super::caller::{self, Activity};
use crate::catalog::{Resource, Runtime};
use crate::model::{Diagnosis, Footprint, Frame, Gauge, Layer, Process, ResourceUse, State};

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
    process.caller = caller::of(process);
    process.notes = notes(&process.resources);
}

fn diagnose(process: &Process) -> Option<Diagnosis> {
    let resources = &process.resources;
    let in_hsa = |used: &&ResourceUse| used.resource.runtime() == Runtime::Hsa;
    let rising = || resources.iter().filter(|used| used.state != State::Stable);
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
        (None, None) => beyond_the_calls(&process.footprint)?,
    };
    Some(Diagnosis { layer, reason })
}

/// The runtime that makes these HSA objects, or `None` for the program itself.
fn maker(used: &ResourceUse, process: &Process) -> Option<Runtime> {
    let active = used
        .sites
        .iter()
        .find(|site| caller::activity(site, process) == Activity::Adding);
    let above_hsa = |frame: &Frame| match Runtime::of_library(&frame.module) {
        None if frame.module.starts_with("libamdocl") => Some(Runtime::OpenCl),
        runtime => runtime.filter(|&runtime| runtime != Runtime::Hsa),
    };
    match active.or(used.sites.first()) {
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

fn beyond_the_calls(footprint: &Footprint) -> Option<(Layer, String)> {
    let grows = |gauge: &Option<Gauge>| {
        gauge
            .as_ref()
            .is_some_and(|gauge| gauge.growth_per_second > 0.0)
    };
    let Footprint {
        memory,
        vram,
        gtt,
        descriptors,
        mappings,
    } = footprint;
    let below = [
        (vram, "the driver's VRAM grows"),
        (gtt, "the driver's GTT grows"),
        (descriptors, "descriptors pile up"),
        (mappings, "mappings pile up"),
    ];
    let found: Vec<_> = below
        .into_iter()
        .filter(|(gauge, _)| grows(gauge))
        .map(|(_, words)| words)
        .collect();
    if !found.is_empty() {
        return Some((
            Layer::BelowRuntime,
            format!("Every counted call balances, yet {}.", found.join(" and ")),
        ));
    }
    grows(memory).then(|| {
        (
            Layer::Heap,
            "Memory grows while every GPU resource is level, so this is no GPU leak.".to_owned(),
        )
    })
}

/// Findings that are worth a sentence of their own.
fn notes(resources: &[ResourceUse]) -> Vec<String> {
    let past_limit = |used: &ResourceUse| {
        used.resource == Resource::HsaSignal
            && used.state != State::Stable
            && used.outstanding > KFD_EVENTS
    };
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
    use crate::model::Site;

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
            growth_per_second: 1.0,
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
    fn a_signal_leak_past_the_drivers_events_gets_a_note() {
        let past = leaking(Resource::HsaSignal, &[]);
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
