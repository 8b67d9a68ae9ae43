//! A parsed scrape.

use std::collections::BTreeMap;

/// One line of a scrape.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// The metric.
    pub name: String,
    /// Its labels, unescaped.
    pub labels: BTreeMap<String, String>,
    /// Its value.
    pub value: f64,
}

/// One scrape in Prometheus's text format.
#[derive(Clone, Debug)]
pub struct Metrics {
    /// As it was sent.
    pub text: String,
    /// Its samples.
    pub samples: Vec<Sample>,
}

impl Sample {
    /// The value of a label; empty if it is absent, as in Prometheus.
    pub fn label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }

    fn parse(line: &str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, mut rest) = series.split_once('{').unwrap_or((series, "}"));
        let mut labels = BTreeMap::new();
        while rest != "}" {
            let (label, quoted) = rest.split_once("=\"")?;
            let (mut chars, mut text) = (quoted.chars(), String::new());
            loop {
                text.push(match chars.next()? {
                    '"' => break,
                    '\\' => match chars.next()? {
                        'n' => '\n',
                        escaped @ ('"' | '\\') => escaped,
                        _ => return None,
                    },
                    plain => plain,
                });
            }
            labels.insert(label.to_owned(), text);
            rest = chars.as_str().trim_start_matches(',');
        }
        Some(Self {
            name: name.to_owned(),
            labels,
            value: value.parse().ok()?,
        })
    }
}

impl Metrics {
    /// Panics on a line that is not valid.
    pub fn parse(text: String) -> Self {
        let samples = text
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(|line| Sample::parse(line).unwrap_or_else(|| panic!("bad sample: {line:?}")))
            .collect();
        Self { text, samples }
    }

    /// The samples of a metric that have all these labels.
    pub fn select(&self, name: &str, labels: &[(&str, &str)]) -> Vec<&Sample> {
        let has_labels = |sample: &&Sample| labels.iter().all(|&(k, v)| sample.label(k) == v);
        let named = self.samples.iter().filter(|sample| sample.name == name);
        named.filter(has_labels).collect()
    }

    /// The value of the one such sample. Panics if there are several.
    #[track_caller]
    pub fn value(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let found = self.select(name, labels);
        assert!(found.len() <= 1, "several series match: {found:?}");
        found.first().map(|sample| sample.value)
    }

    /// The same for a count. Panics if it is negative or has a fraction.
    #[track_caller]
    pub fn count(&self, name: &str, labels: &[(&str, &str)]) -> Option<u64> {
        let value = self.value(name, labels)?;
        let count = value.to_string().parse();
        Some(count.unwrap_or_else(|_| panic!("{name} {labels:?} is {value}, not a count")))
    }

    /// A count of one process's resource.
    #[track_caller]
    pub fn of(&self, name: &str, pid: u32, resource: &str) -> Option<u64> {
        self.count(name, &[("pid", &pid.to_string()), ("resource", resource)])
    }

    /// `hipleak_outstanding_objects` of one process's resource.
    #[track_caller]
    pub fn outstanding(&self, pid: u32, resource: &str) -> Option<u64> {
        self.of("hipleak_outstanding_objects", pid, resource)
    }

    /// Whether `hipleak_leak_state` calls one process's resource leaking.
    #[track_caller]
    pub fn is_leaking(&self, pid: u32, resource: &str) -> bool {
        self.of("hipleak_leak_state", pid, resource) == Some(2)
    }

    /// `hipleak_process_info` of a process, if it is exported.
    pub fn process(&self, pid: u32) -> Option<&Sample> {
        let found = self.select("hipleak_process_info", &[("pid", &pid.to_string())]);
        found.first().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_unescaped() {
        let text = "# HELP a A.\na{comm=\"x \\\"\\\\\\n},\",pid=\"7\"} 3\nb 1e3\n";
        let metrics = Metrics::parse(text.into());
        assert_eq!(metrics.count("a", &[("comm", "x \"\\\n},")]), Some(3));
        assert_eq!(metrics.count("a", &[("pid", "8")]), None);
        assert_eq!(metrics.count("b", &[]), Some(1000));
    }

    #[test]
    fn invalid_lines_are_refused() {
        for line in ["a", "a{b=\"c} 1", "a{b=\"\\x\"} 1", "a{b=\"c\"d\"} 1"] {
            assert_eq!(Sample::parse(line), None, "{line}");
        }
    }
}
