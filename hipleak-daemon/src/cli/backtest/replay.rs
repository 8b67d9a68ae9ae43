//! Puts one recorded series through the detector.

use std::ops::Range;
use std::time::Duration;

use serde::Serialize;

use super::reply::{Labels, Series};
use crate::analysis::verdict::{Detector, Sample, Sensitivity, Unit, is_usable};
use crate::catalog::Resource;
use crate::model::{Point, State};

/// Times in Unix seconds. The present in milliseconds lies far beyond.
const UNIX_SECONDS: Range<f64> = 0.0..1e11;
/// A nameless series of memory that reaches this counts bytes rather than allocations.
const MANY_ALLOCATIONS: f64 = 1024.0 * 1024.0;

/// The verdict on one series.
#[derive(Debug, Serialize)]
pub struct Judged {
    pub labels: Labels,
    pub unit: Unit,
    /// The samples that were judged.
    pub samples: usize,
    /// Those that were NaN or infinite, or repeated a time.
    pub ignored_samples: usize,
    /// When it was first called leaking, in whole Unix seconds.
    pub first_leaking_at: Option<u64>,
    /// The rate at that moment, else at the last sample.
    pub growth_per_second: f64,
    /// The reason at that moment, else at the last sample.
    pub reason: String,
    /// The state at the last sample.
    pub final_state: State,
}

/// A series that cannot be judged.
#[derive(Debug, Serialize)]
pub struct Skipped {
    pub labels: Labels,
    pub reason: &'static str,
}

/// Judges a series. `unit` is for one whose metric name does not tell.
pub fn replay(
    series: Series,
    unit: Option<Unit>,
    sensitivity: Sensitivity,
) -> Result<Judged, Skipped> {
    let Series { labels, values, .. } = series;
    let given = values.len();
    let mut points: Vec<Point> = values.into_iter().map(|(t, v)| (t.0, v.0)).collect();
    points.retain(|&(at, value)| is_usable(at) && is_usable(value));
    points.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    points.dedup_by_key(|point| point.0);
    let unit = match unit_of(&labels, &points, unit).and_then(|unit| check(&points).and(Ok(unit))) {
        Ok(unit) => unit,
        Err(reason) => return Err(Skipped { labels, reason }),
    };

    let mut detector = Detector::new(unit);
    let mut first_leak = None;
    for &(at, value) in &points {
        let sample = Sample {
            at,
            value,
            cpu_seconds: None,
        };
        detector.observe(sample, sensitivity);
        if first_leak.is_none() && detector.state() == State::Leaking {
            first_leak = Some((Duration::from_secs_f64(at).as_secs(), detector.verdict()));
        }
    }
    let (first_leaking_at, verdict) = first_leak.unzip();
    let verdict = verdict.unwrap_or_else(|| detector.verdict());
    Ok(Judged {
        labels,
        unit,
        samples: points.len(),
        ignored_samples: given - points.len(),
        first_leaking_at,
        growth_per_second: verdict.growth_per_second,
        reason: verdict.reason,
        final_state: detector.state(),
    })
}

fn unit_of(labels: &Labels, points: &[Point], given: Option<Unit>) -> Result<Unit, &'static str> {
    let label = |name| labels.get(name).map(String::as_str);
    match (label("__name__"), label("resource"), given) {
        (Some("hipleak_outstanding_objects"), ..) => Ok(Unit::Objects),
        (Some("hipleak_outstanding_bytes"), ..) => Ok(Unit::Bytes),
        (_, _, Some(unit)) => Ok(unit),
        (Some(_), _, None) => Err("it is another metric"),
        (None, None, None) => Err("it has neither a metric name nor a resource label"),
        (None, Some(name), None) => {
            let sized = (Resource::ALL.iter()).any(|r| r.name() == name && r.has_bytes());
            let large = points.iter().any(|point| point.1 >= MANY_ALLOCATIONS);
            Ok(if sized && large {
                Unit::Bytes
            } else {
                Unit::Objects
            })
        }
    }
}

fn check(points: &[Point]) -> Result<(), &'static str> {
    if points.is_empty() {
        Err("it has no sample that is a number")
    } else if !points.iter().all(|(at, _)| UNIX_SECONDS.contains(at)) {
        Err("its times are not Unix seconds")
    } else {
        Ok(())
    }
}
