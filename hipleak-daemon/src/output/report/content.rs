//! What a report says. The verdict comes first, and a healthy process gets little more.

use std::collections::BTreeSet;

use super::document::{Block, Line, Span, code, fact, heading, prose};
use super::sites;
use crate::model::{AgeBucket, Forecast, Gauge, Limit, Process, ResourceUse, State};
use crate::output::words::{self, Measure, sentence};
use crate::output::{VERSION, workload_name};
use crate::text;

pub fn of(process: &Process) -> Vec<Block<'_>> {
    let title = vec![
        prose("hipleak report: "),
        code(workload_name(&process.comm, &process.workload)),
        prose(format!(", pid {}", process.pid)),
    ];
    let mut blocks = vec![Block::Title(title), Block::List(findings(process))];
    blocks.extend(resources(process));
    for used in suspects(process) {
        blocks.extend(evidence(used, process));
    }
    blocks.extend(footprint(process));
    for (title, items) in [
        ("Who holds the objects", holders(process)),
        ("Versions", versions(process)),
        ("Known leaks", advisories(process)),
        ("What hipleak could not see", blind_spots(process)),
    ] {
        if !items.is_empty() {
            blocks.extend([heading(title), Block::List(items)]);
        }
    }
    let cost = match process.overhead_seconds {
        seconds @ ..1.0 => format!("{:.0} ms", seconds * 1e3),
        seconds => text::duration(seconds),
    };
    let credit = format!("By hipleak {VERSION}, whose probes cost this process about {cost}.");
    blocks.push(Block::Paragraph(vec![prose(credit)]));
    blocks
}

/// The resources that grow.
fn suspects(process: &Process) -> impl Iterator<Item = &ResourceUse> {
    (process.resources.iter()).filter(|used| used.state != State::Stable)
}

fn findings(process: &Process) -> Vec<Line> {
    let worst = suspects(process).filter(|used| used.state == process.state);
    let worst: Vec<_> = worst.map(|used| format!("`{}`", used.resource)).collect();
    let verdict = match suspects(process).next() {
        Some(first) => format!(" {}. {}", worst.join(", "), sentence(&first.reason)),
        None if process.resources.is_empty() => ". No GPU object was counted.".to_owned(),
        None => ". No count of GPU objects or bytes keeps rising.".to_owned(),
    };
    let mut facts = vec![vec![
        Span::Label("Verdict"),
        Span::State(process.state),
        prose(verdict),
    ]];
    if let Some(found) = &process.diagnosis {
        let (layer, reason) = (words::layer(found.layer), sentence(&found.reason));
        facts.push(fact("Layer", format!("{layer}. {reason}")));
    }
    if let Some((share, path)) = sites::culprit(process) {
        facts.push(vec![
            Span::Label("Caller"),
            prose(format!("{share} from ")),
            code(path),
        ]);
    }
    let label = match process.ended {
        None => "Time left",
        Some(_) => "Last forecast",
    };
    facts.extend(
        process
            .forecasts
            .iter()
            .map(|next| fact(label, forecast(next))),
    );
    facts.push(fact("Process", life(process)));
    if let Some(seen) = words::faults(&process.faults) {
        let words = format!("{seen} in the kernel log. A fault can end a process without a leak.");
        facts.push(fact("GPU faults", words));
    }
    facts.extend(
        process
            .notes
            .iter()
            .map(|note| fact("Note", sentence(note))),
    );
    facts
}

fn forecast(forecast: &Forecast) -> String {
    let headroom = match forecast.limit {
        Limit::Descriptors | Limit::Mappings => text::count(forecast.headroom as f64),
        _ => text::bytes(forecast.headroom as f64),
    };
    let (left, limit) = (
        text::duration(forecast.seconds),
        words::limit(forecast.limit),
    );
    format!("{left} until it runs out of {limit} ({headroom} to go).")
}

fn life(process: &Process) -> String {
    let (what, at) = match process.ended {
        None => ("last seen running", process.observed_at),
        Some(end) if end.oom_killed => ("killed by the kernel for lack of memory", end.at),
        Some(end) => ("ended", end.at),
    };
    let age = text::duration((at - process.started_at).max(0.0));
    format!("{what} at {}, {age} after its start.", words::time(at))
}

fn resources(process: &Process) -> Vec<Block<'_>> {
    let Some(first) = process.resources.first() else {
        return Vec::new();
    };
    let row = |used: &ResourceUse| {
        vec![
            code(used.resource.name()),
            Span::State(used.state),
            prose(Measure::objects(used).outstanding()),
            prose(Measure::bytes(used).map_or_else(String::new, Measure::outstanding)),
            prose(Measure::telling(used).rate()),
            prose(text::count(used.acquired as f64)),
            prose(text::count(used.released as f64)),
        ]
    };
    let mut blocks = vec![Block::Table {
        headings: vec![
            "Resource",
            "State",
            "Outstanding",
            "Size",
            "Growth",
            "Acquired",
            "Released",
        ],
        text_columns: 2,
        rows: process.resources.iter().map(row).collect(),
    }];
    if suspects(process).next().is_none() {
        blocks.push(plot(
            first.resource.name(),
            Measure::telling(first),
            first.state,
        ));
    }
    blocks
}

fn evidence<'a>(used: &'a ResourceUse, process: &Process) -> Vec<Block<'a>> {
    let title = vec![
        code(used.resource.name()),
        prose(" is "),
        Span::State(used.state),
    ];
    let (objects, bytes) = (Measure::objects(used), Measure::bytes(used));
    let mut facts = vec![
        fact("Why", sentence(&used.reason)),
        fact("Objects", objects.level_and_rate()),
    ];
    facts.extend(bytes.map(|bytes| fact("Size", bytes.level_and_rate())));
    facts.extend(used.memory_per_object.map(|each| {
        let words = format!("the process grows by {} for each", text::bytes(each));
        fact("Memory per object", words)
    }));
    if !used.ages.is_empty() {
        facts.push(fact("Ages", ages(&used.ages)));
    }
    let mut blocks = vec![Block::Heading(title), Block::List(facts)];
    blocks.push(plot("Outstanding", Measure::telling(used), used.state));
    blocks.extend(sites::blocks(used, process));
    blocks
}

/// Where nothing grows, the largest call site of each resource gets one line.
fn holders(process: &Process) -> Vec<Line> {
    let holding = |used: &&ResourceUse| process.state == State::Stable && used.outstanding > 0;
    let line = |used: &ResourceUse| {
        let site = *sites::largest(used).first()?;
        let share = prose(format!(": {} from ", sites::percent(sites::weight(site))));
        Some(vec![
            code(used.resource.name()),
            share,
            code(sites::path(site)),
        ])
    };
    process
        .resources
        .iter()
        .filter(holding)
        .filter_map(line)
        .collect()
}

fn plot<'a>(subject: &'static str, measure: Measure<'a>, state: State) -> Block<'a> {
    Block::Plot {
        subject,
        history: measure.history,
        unit: measure.unit,
        state,
    }
}

/// `5% under 60 s, 40% 60 s to 10 min, 55% over 10 min`.
fn ages(buckets: &[AgeBucket]) -> String {
    let mut from = None;
    let mut parts = Vec::new();
    for bucket in buckets {
        let until = bucket
            .under_seconds
            .map(|seconds| text::duration(seconds as f64));
        let range = match (&from, &until) {
            (None, None) => "of any age".to_owned(),
            (None, Some(until)) => format!("under {until}"),
            (Some(from), Some(until)) => format!("from {from} to {until}"),
            (Some(from), None) => format!("over {from}"),
        };
        if bucket.share >= 0.0005 {
            parts.push(format!("{} {range}", sites::percent(bucket.share)));
        }
        from = until;
    }
    parts.join(", ")
}

fn footprint(process: &Process) -> Vec<Block<'_>> {
    fn known<'a>(
        name: &'static str,
        gauge: Option<&'a Gauge>,
        unit: fn(f64) -> String,
    ) -> Option<(&'static str, Measure<'a>)> {
        Some((name, Measure::gauge(gauge?, unit)))
    }
    let footprint = &process.footprint;
    let gauges = [
        known(
            "Anonymous memory and swap",
            footprint.memory.as_ref(),
            text::bytes,
        ),
        known("VRAM", footprint.vram.as_ref(), text::bytes),
        known("GTT", footprint.gtt.as_ref(), text::bytes),
        known("Descriptors", footprint.descriptors.as_ref(), text::count),
        known("Mappings", footprint.mappings.as_ref(), text::count),
    ];
    let gauges = || gauges.into_iter().flatten();
    let facts: Vec<_> = gauges()
        .map(|(name, gauge)| fact(name, gauge.level_and_rate()))
        .collect();
    if facts.is_empty() {
        return Vec::new();
    }
    let rising = gauges().filter(|(_, gauge)| gauge.growth > 0.0);
    let plots = rising.map(|(name, gauge)| plot(name, gauge, State::Growing));
    [heading("Footprint"), Block::List(facts)]
        .into_iter()
        .chain(plots)
        .collect()
}

/// The runtimes, then the other modules of the stacks shown. No build id appears twice.
fn versions(process: &Process) -> Vec<Line> {
    let (mut lines, mut listed) = (Vec::new(), BTreeSet::new());
    for mapped in &process.runtimes {
        let name = words::release(mapped.runtime, &mapped.version) + ": ";
        let mut line = vec![prose(name), code(&mapped.path)];
        if let Some(id) = &mapped.build_id {
            listed.insert(id);
            line.extend([prose(", build id "), code(id)]);
        }
        lines.push(line);
    }
    let sites = suspects(process).flat_map(sites::largest);
    for frame in sites.flat_map(|site| site.frames.iter()) {
        if let Some(id) = frame.build_id.as_ref().filter(|&id| listed.insert(id)) {
            lines.push(vec![code(&frame.module), prose(", build id "), code(id)]);
        }
    }
    lines
}

fn advisories(process: &Process) -> Vec<Line> {
    let mut listed = BTreeSet::new();
    (process
        .runtimes
        .iter()
        .flat_map(|mapped| &mapped.advisories))
    .filter(|known| listed.insert(&known.summary))
    .map(|known| {
        let (summary, fix) = (sentence(&known.summary), sentence(&known.fix));
        let words = prose(format!(": {summary} {fix} "));
        vec![code(&known.id), words, Span::Link(known.reference.clone())]
    })
    .collect()
}

fn blind_spots(process: &Process) -> Vec<Line> {
    let mut lines: Vec<_> = (process.blind_spots.iter())
        .map(|spot| vec![prose(sentence(spot))])
        .collect();
    let marks: BTreeSet<_> = (process.resources.iter())
        .filter_map(|used| words::inexactness(used.accuracy))
        .collect();
    for (mark, meaning) in marks {
        lines.push(vec![prose(format!(
            "A figure with `{mark}` is not exact: {meaning}."
        ))]);
    }
    for used in process
        .resources
        .iter()
        .filter(|used| used.paused_seconds > 0.0)
    {
        let (resource, paused) = (used.resource, text::duration(used.paused_seconds));
        let words =
            format!("`{resource}` went uncounted for {paused} to keep the overhead budget.");
        lines.push(vec![prose(words)]);
    }
    lines
}
