//! Draws histories.

use maud::{Markup, html};

use super::words::{self, Measure};
use crate::model::{Point, State};
use crate::text;

/// The lowest value in each of `steps` equal spans of time, from 0 at the bottom to 1 at the top.
///
/// What grows fills the height. What is stable stands on zero, so that noise looks like noise.
fn outline(history: &[Point], state: State, steps: u32) -> Vec<f64> {
    let (Some(&(start, mut held)), Some(&(end, _))) = (history.first(), history.last()) else {
        return Vec::new();
    };
    let mut rest = history;
    let floors: Vec<f64> = (1..=steps)
        .map(|step| {
            let until = end - (end - start) * f64::from(steps - step) / f64::from(steps);
            let within;
            (within, rest) = rest.split_at(rest.partition_point(|&(at, _)| at <= until));
            let values = within.iter().map(|&(_, value)| value);
            let floor = values.reduce(f64::min).unwrap_or(held);
            // A run of equal values has points only at its ends.
            held = within.last().map_or(held, |&(_, value)| value);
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
pub fn thumbnail(measure: Measure, state: State) -> Option<Markup> {
    let caption = caption(measure.history, measure.unit)?;
    let heights = outline(measure.history, state, 31);
    let points = (0..).map(|step| f64::from(step) / 30.0).zip(heights);
    Some(html! {
        svg.(state.name()) width="120" height="22" role="img" { title { (caption) } (area(points, 22)) }
    })
}

/// A filled line through points from 0 to 1, left to right, stretched to the width that it is given.
fn area(points: impl Iterator<Item = (f64, f64)>, height: u32) -> Markup {
    let points = points.map(|(x, y)| format!("{:.0},{:.0}", 999.0 * x, 999.0 * (1.0 - y)));
    let points = points.collect::<Vec<_>>().join(" ");
    html! {
        svg viewBox="0 0 999 999" preserveAspectRatio="none" height=(height) {
            polygon points={ "0,999 " (points) " 999,999" } {}
            polyline points=(points) {}
        }
    }
}

/// A plot of `width` block characters.
pub fn sparkline(history: &[Point], state: State, width: u32) -> String {
    let block = |height: f64| {
        let mut blocks = "█▇▆▅▄▃▂".chars().zip((1..8).rev());
        let reached = blocks.find(|&(_, level)| height * 7.0 + 0.5 >= f64::from(level));
        reached.map_or('▁', |(block, _)| block)
    };
    outline(history, state, width)
        .into_iter()
        .map(block)
        .collect()
}

/// A plot with axes, whose values start from zero. Nothing, without two moments to join.
///
/// Only the line is stretched to the screen, so the labels keep their size on a phone.
pub fn chart(
    subject: &str,
    history: &[Point],
    unit: fn(f64) -> String,
    state: State,
) -> Option<Markup> {
    const MOST_POINTS: usize = 600;
    const HEIGHT: u32 = 150;
    let [(start, _), .., (end, _)] = *history else {
        return None;
    };
    let top = history.iter().map(|&(_, value)| value).fold(1.0, f64::max);
    // From the end, so that thinning keeps the latest value.
    let thinned = history
        .iter()
        .rev()
        .step_by(history.len().div_ceil(MOST_POINTS))
        .rev();
    let points = thinned.map(|&(at, value)| ((at - start) / (end - start).max(1.0), value / top));
    Some(html! {
        figure {
            figcaption { (subject) ": " (caption(history, unit)?) }
            svg.chart.(state.name()) height=(HEIGHT + 24) role="img" {
                @for value in [0.0, (top / 2.0).round(), top] {
                    @let y = (f64::from(HEIGHT) * (1.0 - value / top)).round();
                    line x2="100%" y1=(y) y2=(y) {}
                    text x="-8" y=(y + 4.0) text-anchor="end" { (unit(value)) }
                }
                text y=(HEIGHT + 18) { "−" (text::duration(end - start)) }
                text x="100%" y=(HEIGHT + 18) text-anchor="end" { (words::time(end)) }
                (area(points, HEIGHT))
            }
        }
    })
}

/// `14,291 to 142,909 in 30 min`. Nothing, without two moments to compare.
pub fn caption(history: &[Point], unit: fn(f64) -> String) -> Option<String> {
    let [(start, first), .., (end, last)] = *history else {
        return None;
    };
    let (first, last, span) = (unit(first), unit(last), text::duration(end - start));
    Some(format!("{first} to {last} in {span}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(values: impl Fn(f64) -> f64) -> Vec<Point> {
        (0..=80).map(f64::from).map(|at| (at, values(at))).collect()
    }

    #[test]
    fn a_level_reached_at_once_and_kept_is_no_late_jump() {
        let history = [(0.0, 21.0), (5.0, 133.0), (600.0, 133.0)];
        assert_eq!(sparkline(&history, State::Stable, 5), "▁▄▄▄▄");
    }

    #[test]
    fn a_leak_fills_the_height_and_noise_does_not() {
        let drip = history(|at| 1e6 + at);
        assert_eq!(sparkline(&drip, State::Leaking, 8), "▁▂▃▄▅▆▇█");
        let noise = history(|at| 1e6 + at % 13.0);
        assert_eq!(sparkline(&noise, State::Stable, 8), "▄▄▄▄▄▄▄▄");
        assert_eq!(sparkline(&history(|_| 0.0), State::Stable, 3), "▁▁▁");
    }

    #[test]
    fn steps_are_spans_of_time_however_the_samples_are_spread() {
        let uneven = [
            (0.0, 0.0),
            (70.0, 7.0),
            (78.0, 7.0),
            (79.0, 7.0),
            (80.0, 7.0),
        ];
        assert_eq!(sparkline(&uneven, State::Growing, 4), "▁▁▁█");
        assert_eq!(sparkline(&[], State::Growing, 4), "");
    }
}
