//! Sums up measurements, and prints them as Markdown tables.

use std::fmt;
use std::time::Duration;

/// The median of some measurements, and the range of their middle half.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<f64> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let quartile = |number: usize| {
            let quarters = (sorted.len() - 1) * number;
            let (below, above) = (sorted[quarters / 4], sorted[quarters.div_ceil(4)]);
            below + (above - below) * (quarters % 4) as f64 / 4.0
        };
        Self {
            low: quartile(1),
            median: quartile(2),
            high: quartile(3),
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { low, median, high }, digits) = (self, f.precision().unwrap_or(2));
        write!(f, "{median:.digits$} ({low:.digits$} to {high:.digits$})")
    }
}

/// The order in which so many contestants run in a round, so that none is always first.
pub fn turns(contestants: usize, round: usize) -> impl Iterator<Item = usize> {
    (0..contestants).map(move |turn| (turn + round) % contestants)
}

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Begins a table, whose `columns` are separated by `|`.
pub fn table(title: &str, columns: &str) {
    let rule = "|---".repeat(columns.split('|').count());
    println!("\n## {title}\n\n| {columns} |\n{rule}|");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_are_interpolated() {
        let shown = |values: &[f64]| Spread::of(values.iter().copied()).to_string();
        assert_eq!(shown(&[7.0]), "7.00 (7.00 to 7.00)");
        assert_eq!(shown(&[4.0, 1.0, 3.0, 2.0]), "2.50 (1.75 to 3.25)");
        assert_eq!(shown(&[900.0, 1.0, 3.0, 2.0, 4.0]), "3.00 (2.00 to 4.00)");
    }
}
