//! Draws histories.

use super::words::Measure;
use crate::snapshot::{Point, State};
use crate::text;

/// The lowest value in each of `steps` equal spans of time, from 0 at the bottom to 1 at the top.
///
/// What grows fills the height. What is stable stands on zero, so that noise looks like noise.
fn outline(history: &[Point], state: State, steps: u32) -> Vec<f64> {
    let (Some(&(start, mut floor)), Some(&(end, _))) = (history.first(), history.last()) else {
        return Vec::new();
    };
    let mut rest = history;
    let floors: Vec<f64> = (1..=steps)
        .map(|step| {
            let until = end - (end - start) * f64::from(steps - step) / f64::from(steps);
            let within;
            (within, rest) = rest.split_at(rest.partition_point(|&(at, _)| at <= until));
            let values = within.iter().map(|&(_, value)| value);
            floor = values.reduce(f64::min).unwrap_or(floor);
            floor
        })
        .collect();
    let top = floors.iter().copied().fold(0.0, f64::max);
    let (bottom, height) = match state {
        State::Stable => (0.0, 0.4),
        _ => (floors.iter().copied().fold(top, f64::min), 1.0),
    };
    let scale = |floor| height * (floor - bottom) / (top - bottom).max(1.0);
    floors.into_iter().map(scale).collect()
}

/// A small plot for a row of a table.
pub fn thumbnail(measure: Measure, state: State) -> String {
    let ([(start, first), .., (end, last)], unit) = (measure.history, measure.unit) else {
        return String::new();
    };
    let heights = outline(measure.history, state, 31).into_iter();
    let points: Vec<_> = (heights.enumerate())
        .map(|(step, height)| format!("{},{:.1}", step * 4, 22.0 - 20.0 * height))
        .collect();
    format!(
        "<svg class=\"{}\" width=\"120\" height=\"23\" role=\"img\">\
         <title>From {} to {} in {}</title>\
         <polygon points=\"0,23 {points} 120,23\"/><polyline points=\"{points}\"/></svg>",
        state.name(),
        unit(*first),
        unit(*last),
        text::duration(end - start),
        points = points.join(" "),
    )
}
