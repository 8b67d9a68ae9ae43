//! Spells a report as one self-contained page.

use maud::{Markup, Render, html};

use super::document::{Block, Span, is_plain_https};
use super::flame;
use crate::output::{html, plot};
use crate::text;

pub fn render(blocks: &[Block], name: &str) -> String {
    let body = html! { article.report { @for block in blocks { (block) } } };
    html::document(&format!("hipleak report: {name}"), &body)
}

impl Render for Block<'_> {
    fn render(&self) -> Markup {
        html! {
            @match self {
                Block::Title(spans) => h1 { (line(spans)) },
                Block::Heading(spans) => h2 { (line(spans)) },
                Block::Paragraph(spans) => p { (line(spans)) },
                Block::List(items) => ul { @for item in items { li { (line(item)) } } },
                Block::Table { headings, text_columns, rows } => div.wide { table {
                    thead { tr { @for (column, heading) in headings.iter().enumerate() {
                        th.number[column >= *text_columns] { (heading) }
                    } } }
                    tbody { @for row in rows { tr { @for (column, cell) in row.iter().enumerate() {
                        @let is_figure = column >= *text_columns;
                        td.number[is_figure] data-heading=[headings.get(column).filter(|_| is_figure)] { (cell) }
                    } } } }
                } },
                Block::Verbatim(lines) => pre { @for line in lines { span { (text::printable(line)) "\n" } } },
                Block::FlameGraph(profile) => (flame::graph(*profile)),
                Block::Plot { subject, history, unit, state } => {
                    (plot::chart(subject, history, *unit, *state).unwrap_or_default())
                },
            }
        }
    }
}

fn line(spans: &[Span]) -> Markup {
    html! { @for span in spans { (span) } }
}

impl Render for Span {
    fn render(&self) -> Markup {
        html! {
            @match self {
                Span::Prose(sentences) => (html::prose(sentences)),
                Span::Label(label) => { b { (label) ":" } " " },
                Span::State(state) => (html::badge(*state)),
                Span::Link(to) if is_plain_https(to) => a href=(to) rel="noreferrer" { (to) },
                Span::Code(name) | Span::Link(name) => code { (text::printable(name)) },
            }
        }
    }
}
