//! What a series counts, and how patiently it is judged.

use serde::{Deserialize, Serialize};

use crate::text;

/// What a series counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    /// Outstanding objects
    Objects,
    /// Their size
    Bytes,
}

impl Unit {
    /// Its name in tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::Objects => "objects",
            Self::Bytes => "bytes",
        }
    }

    /// An amount for people: `4,300 objects` or `1.5 GiB`.
    pub fn amount(self, value: f64) -> String {
        match self {
            Self::Objects => format!("{} objects", text::count(value)),
            Self::Bytes => text::bytes(value),
        }
    }

    /// A rate for people: `4,300/s` or `25.6 MiB/min`.
    pub fn rate(self, per_second: f64) -> String {
        match self {
            Self::Objects => text::rate(per_second, text::count),
            Self::Bytes => text::rate(per_second, text::bytes),
        }
    }
}

/// How much evidence a leak needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Sensitivity {
    /// Twice the time and twice the gain: for warm-ups of up to 40 minutes
    Low,
    /// Allows for warm-ups of up to 20 minutes
    #[default]
    Normal,
    /// Half the time and half the gain: for test machines
    High,
}
