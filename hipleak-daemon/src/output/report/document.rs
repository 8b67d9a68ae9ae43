//! A report's structure, apart from its markup. No text in here is trusted.

use super::profile::Profile;
use crate::model::{Point, State};
use crate::output::Severity;

pub type Line = Vec<Span>;

pub enum Span {
    /// Sentences, with code between backticks.
    Prose(String),
    /// A name, shown exactly.
    Code(String),
    Label(&'static str),
    State(Severity),
    /// An address. It becomes a link only if it is a plain `https` one.
    Link(String),
}

pub enum Block<'a> {
    Title(Line),
    Heading(Line),
    Paragraph(Line),
    List(Vec<Line>),
    /// Headings and rows. The first `text_columns` are aligned left, and the figures right.
    Table {
        headings: Vec<&'static str>,
        text_columns: usize,
        rows: Vec<Vec<Span>>,
    },
    Verbatim(Vec<String>),
    /// Only a page can show this.
    FlameGraph(Profile<'a>),
    Plot {
        subject: &'static str,
        history: &'a [Point],
        unit: fn(f64) -> String,
        state: State,
    },
}

pub fn prose(text: impl Into<String>) -> Span {
    Span::Prose(text.into())
}

pub fn code(text: impl Into<String>) -> Span {
    Span::Code(text.into())
}

/// `Label: words`.
pub fn fact(label: &'static str, words: impl Into<String>) -> Line {
    vec![Span::Label(label), prose(words)]
}

pub fn heading(words: &str) -> Block<'static> {
    Block::Heading(vec![prose(words)])
}

pub fn is_plain_https(address: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/.-_#?=%+~:".contains(c);
    address.starts_with("https://") && address.chars().all(plain)
}
