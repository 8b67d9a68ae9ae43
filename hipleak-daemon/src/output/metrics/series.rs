//! Writes metric families that share their label sets.

use std::collections::BTreeMap;
use std::mem;

use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Encoder, TextEncoder};

pub type Labels = Vec<(&'static str, String)>;

/// Things to measure, each under its own labels.
///
/// Building labels is most of a scrape's cost, so they are built once and lent to each family.
pub struct Series<'out, T> {
    out: &'out mut Vec<u8>,
    rows: Vec<(Vec<LabelPair>, T)>,
}

impl<'out, T: Copy> Series<'out, T> {
    /// Of things with equal labels the first is kept, since a series may appear only once.
    pub fn new(out: &'out mut Vec<u8>, things: impl IntoIterator<Item = (Labels, T)>) -> Self {
        let mut distinct = BTreeMap::new();
        for (labels, thing) in things {
            distinct.entry(labels).or_insert(thing);
        }
        let rows = distinct
            .into_iter()
            .map(|(labels, thing)| (labels.into_iter().map(pair).collect(), thing))
            .collect();
        Self { out, rows }
    }

    /// Writes a family with a sample for each thing that has a value.
    ///
    /// It is a counter if its name ends in `_total`, else a gauge.
    pub fn family<V: Into<Option<f64>>>(
        &mut self,
        name: &str,
        help: &str,
        value: impl Fn(T) -> V,
    ) -> &mut Self {
        let kind = if name.ends_with("_total") {
            MetricType::COUNTER
        } else {
            MetricType::GAUGE
        };
        let (lenders, samples): (Vec<_>, Vec<_>) = self
            .rows
            .iter_mut()
            .filter_map(|(labels, thing)| {
                let value = value(*thing).into().filter(|value| value.is_finite())?;
                let sample = sample(kind, mem::take(labels), value);
                Some((labels, sample))
            })
            .unzip();
        if samples.is_empty() {
            return self;
        }

        let mut families = [MetricFamily::default()];
        families[0].set_name(name.to_owned());
        families[0].set_help(help.to_owned());
        families[0].set_field_type(kind);
        families[0].set_metric(samples);
        if let Err(error) = TextEncoder.encode(&families, self.out) {
            log::error!("cannot encode {name}: {error}");
        }
        for (labels, sample) in lenders.into_iter().zip(families[0].mut_metric()) {
            *labels = sample.take_label();
        }
        self
    }
}

/// Writes a family whose samples are all 1 and whose labels are the news.
pub fn info(out: &mut Vec<u8>, name: &str, help: &str, labels: impl IntoIterator<Item = Labels>) {
    let samples = labels.into_iter().map(|labels| (labels, 1.0));
    Series::new(out, samples).family(name, help, |one| one);
}

fn pair((name, value): (&str, String)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.to_owned());
    pair.set_value(value);
    pair
}

fn sample(kind: MetricType, labels: Vec<LabelPair>, value: f64) -> Metric {
    let mut sample = Metric::from_label(labels);
    if kind == MetricType::COUNTER {
        let mut counter = Counter::default();
        counter.set_value(value);
        sample.set_counter(counter);
    } else {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        sample.set_gauge(gauge);
    }
    sample
}
