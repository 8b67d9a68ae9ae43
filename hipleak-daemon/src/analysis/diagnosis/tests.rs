//! Which layer is named, and when none is.

use super::*;
use crate::analysis::tracker::Meter;
use crate::model::{Footprint, Gauge, Layer, RuntimeInfo};

/// Memory that has risen by 200 MB.
fn growing() -> Gauge {
    let rise = Some(crate::analysis::growth::tests::straight(1e6, 200.0).describe());
    Gauge {
        growth_per_second: 1e6,
        rise,
        ..Gauge::default()
    }
}

fn concluded(mut process: Process) -> Process {
    conclude(&mut process);
    process
}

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
    concluded(process)
        .diagnosis
        .map(|diagnosis| diagnosis.layer)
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
    assert_eq!(concluded(uncounted).diagnosis, None);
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
    let growing = Some(growing());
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
        sites: used.sites,
        ..growing()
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
    let reason = concluded(process).diagnosis.unwrap().reason.to_string();
    assert!(reason.contains("could explain that: contexts,"), "{reason}");
}

#[test]
fn signals_past_the_drivers_events_get_a_note_even_at_a_level_count() {
    let notes = |outstanding| {
        let used = ResourceUse {
            state: State::Stable,
            outstanding,
            ..leaking(Resource::HsaSignal, &[])
        };
        concluded(Process {
            resources: vec![used],
            ..Process::default()
        })
        .notes
    };
    assert_eq!(notes(4000), []);
    assert_eq!(notes(5000), [Finding::Typed(Note::OutOfKfdEvents)]);
}
