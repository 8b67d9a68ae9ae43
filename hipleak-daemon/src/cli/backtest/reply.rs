//! Reads a reply of Prometheus's `query_range`, one series at a time.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::{anyhow, bail};
use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::error::Category;

use super::spool::Labels;
use crate::text::printable;

/// The most JSON that one series may take, which is over half a million samples.
/// Prometheus gives at most 11,000.
const MOST_SERIES_BYTES: usize = 16 << 20;
/// The most series in one reply. Each leaves a row of the outcome in memory.
pub const MOST_SERIES: usize = 100_000;
/// The most text in the labels of one series.
pub const MOST_LABEL_BYTES: usize = 8 << 10;
/// How much of a message from the input is repeated.
const MOST_QUOTED_CHARS: usize = 400;

const WANTED: &str = "ask /api/v1/query_range, with start, end and step";

/// One element of the result.
#[derive(Debug, Deserialize)]
#[serde(expecting = "a series with \"metric\" and \"values\"")]
pub struct Series {
    #[serde(default, rename = "metric")]
    pub labels: Labels,
    /// Unix seconds and the value then, as they came.
    #[serde(default)]
    pub values: Vec<(Number, Number)>,
    /// Only an instant vector has this.
    value: Option<IgnoredAny>,
}

/// Hands each series to `each`, and returns the server's warnings.
pub fn read(
    input: impl Read,
    each: &mut dyn FnMut(Series) -> io::Result<()>,
) -> anyhow::Result<Vec<String>> {
    let allowance = Cell::new(MOST_SERIES_BYTES);
    let mut input = BufReader::new(Limited(input, &allowance));
    if is_blank(&mut input)? {
        bail!("it is empty; if it comes from curl, look at curl's error");
    }
    let mut json = serde_json::Deserializer::from_reader(input);
    let mut reply = Reply {
        each,
        allowance: &allowance,
        series: None,
        refusal: None,
        warnings: Vec::new(),
    };
    let parsed = reply.deserialize(&mut json).and_then(|()| json.end());
    match (reply.refusal, parsed) {
        (Some(refusal), _) => Err(anyhow!(refusal)),
        (None, Err(error)) => Err(explain(&error)),
        (None, Ok(())) if reply.series.is_none() => Err(anyhow!("it holds no result; {WANTED}")),
        (None, Ok(())) => Ok(reply.warnings),
    }
}

fn is_blank(input: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let text = input.fill_buf()?;
        let length = text.len();
        if length == 0 || !text.trim_ascii().is_empty() {
            return Ok(length == 0);
        }
        input.consume(length);
    }
}

fn explain(error: &serde_json::Error) -> anyhow::Error {
    let cause = quote(&error.to_string());
    match error.classify() {
        Category::Io => anyhow!(cause),
        Category::Eof => anyhow!("it is cut short ({cause}); fetch it again"),
        Category::Syntax if cause.starts_with("recursion limit") => {
            anyhow!("it is nested too deeply for a range query's reply ({cause}); {WANTED}")
        }
        Category::Syntax => anyhow!("it is not one JSON document ({cause}); {WANTED}"),
        Category::Data => anyhow!("it is not a range query's reply ({cause}); {WANTED}"),
    }
}

fn quote(text: &str) -> String {
    printable(text.chars().take(MOST_QUOTED_CHARS).collect::<String>())
}

/// Fails once the allowance is used up, so that no input can fill the memory.
struct Limited<'a, R>(R, &'a Cell<usize>);

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(read).ok_or_else(|| {
            io::Error::other(format!(
                "one series takes more than {} MiB; ask for a shorter range or a longer step",
                MOST_SERIES_BYTES >> 20
            ))
        })?;
        self.1.set(left);
        Ok(read)
    }
}

/// Visits the envelope, its `data` and that one's `result` alike. So it takes their keys in any
/// order, and also a reply that `jq` or `promtool` has unwrapped.
struct Reply<'a> {
    each: &'a mut dyn FnMut(Series) -> io::Result<()>,
    allowance: &'a Cell<usize>,
    /// How many series there were, once a result has been seen.
    series: Option<usize>,
    /// Why the reply is of no use although it parses.
    refusal: Option<String>,
    warnings: Vec<String>,
}

impl Reply<'_> {
    fn refuse<E: Error>(&mut self, why: String) -> Result<(), E> {
        self.refusal = Some(why);
        Err(E::custom("refused"))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Reply<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Reply<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with \"data\"")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match key.to_ascii_lowercase().as_str() {
                "data" | "result" => map.next_value_seed(&mut *self)?,
                "resulttype" => {
                    let kind = quote(&map.next_value::<String>()?).to_ascii_lowercase();
                    if kind != "matrix" {
                        return self.refuse(instant(&kind));
                    }
                }
                "error" => {
                    let error: Option<String> = map.next_value()?;
                    if let Some(error) = error.filter(|error| !error.is_empty()) {
                        return self.refuse(format!("the query failed: {}", quote(&error)));
                    }
                }
                "warnings" => {
                    let warnings: Option<Vec<String>> = map.next_value()?;
                    self.warnings
                        .extend(warnings.iter().flatten().map(|text| quote(text)));
                }
                // VictoriaMetrics says so when a storage node did not answer.
                "ispartial" => {
                    let is_partial: Option<bool> = map.next_value()?;
                    let warning = "the reply is partial, so series or samples may be missing";
                    self.warnings
                        .extend((is_partial == Some(true)).then(|| warning.to_owned()));
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut result: A) -> Result<(), A::Error> {
        let mut count = self.series.unwrap_or(0);
        while let Some(series) = result.next_element::<Series>()? {
            count += 1;
            let labels = series.labels.iter();
            if series.value.is_some() {
                return self.refuse(instant("vector"));
            } else if count > MOST_SERIES {
                return self.refuse(format!(
                    "it has more than {MOST_SERIES} series; ask for fewer hosts or a shorter range"
                ));
            } else if labels.map(|(k, v)| k.len() + v.len()).sum::<usize>() > MOST_LABEL_BYTES {
                return self.refuse(format!(
                    "the labels of series {count} take more than {} KiB; drop some in the query",
                    MOST_LABEL_BYTES >> 10
                ));
            }
            if let Err(error) = (self.each)(series) {
                return self.refuse(error.to_string());
            }
            self.allowance.set(MOST_SERIES_BYTES);
        }
        self.series = Some(count);
        Ok(())
    }
}

fn instant(kind: &str) -> String {
    format!("it is an instant {kind}, which has no history; {WANTED}")
}

/// A number, bare or in quotes as Prometheus writes values. `null` is NaN.
#[derive(Clone, Copy, Debug)]
pub struct Number(pub f64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberVisitor).map(Self)
    }
}

struct NumberVisitor;

impl Visitor<'_> for NumberVisitor {
    type Value = f64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<f64, E> {
        let number = text.trim().parse();
        number.map_err(|_| E::invalid_value(Unexpected::Str(&quote(text)), &self))
    }

    fn visit_f64<E>(self, number: f64) -> Result<f64, E> {
        Ok(number)
    }

    fn visit_u64<E>(self, number: u64) -> Result<f64, E> {
        Ok(number as f64)
    }

    fn visit_i64<E>(self, number: i64) -> Result<f64, E> {
        Ok(number as f64)
    }

    fn visit_unit<E>(self) -> Result<f64, E> {
        Ok(f64::NAN)
    }
}
