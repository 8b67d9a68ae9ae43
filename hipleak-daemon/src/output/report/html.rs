//! Spells a report as one self-contained page.

use super::document::{Block, Span, is_plain_https};
use crate::output::html::{self, escape};
use crate::output::plot;

pub fn render(blocks: &[Block], name: &str) -> String {
    let blocks: Vec<_> = blocks.iter().filter_map(block).collect();
    let body = format!(
        "<article class=\"report\">\n{}\n</article>\n",
        blocks.join("\n")
    );
    html::document(&format!("hipleak report: {name}"), &body)
}

fn block(block: &Block) -> Option<String> {
    Some(match block {
        Block::Title(spans) => element("h1", &line(spans)),
        Block::Heading(spans) => element("h2", &line(spans)),
        Block::Paragraph(spans) => element("p", &line(spans)),
        Block::List(items) => {
            let items: String = items
                .iter()
                .map(|item| element("li", &line(item)))
                .collect();
            element("ul", &items)
        }
        Block::Table {
            headings,
            text_columns,
            rows,
        } => {
            let head = row("th", headings.iter().map(|h| escape(h)), *text_columns);
            let body: String = (rows.iter())
                .map(|cells| row("td", cells.iter().map(span), *text_columns))
                .collect();
            let table = element("thead", &head) + &element("tbody", &body);
            format!("<div class=\"wide\"><table>{table}</table></div>")
        }
        Block::Verbatim(lines) => {
            let lines: Vec<_> = lines.iter().map(|line| escape(line)).collect();
            element("pre", &lines.join("\n"))
        }
        &Block::Plot {
            subject,
            history,
            unit,
            state,
        } => {
            let caption = format!("{subject}: {}", plot::caption(history, unit)?);
            let chart = plot::chart(history, unit, state)?;
            element("figure", &(element("figcaption", &caption) + &chart))
        }
    })
}

fn row(tag: &str, cells: impl Iterator<Item = String>, text_columns: usize) -> String {
    let cell = |(column, cell): (usize, String)| {
        if column < text_columns {
            element(tag, &cell)
        } else {
            format!("<{tag} class=\"number\">{cell}</{tag}>")
        }
    };
    element("tr", &cells.enumerate().map(cell).collect::<String>())
}

fn line(spans: &[Span]) -> String {
    spans.iter().map(span).collect()
}

fn span(span: &Span) -> String {
    match span {
        Span::Prose(sentences) => html::prose(sentences),
        Span::Label(label) => format!("<b>{label}:</b> "),
        Span::State(state) => html::badge(*state),
        Span::Link(address) if is_plain_https(address) => {
            format!("<a href=\"{address}\" rel=\"noreferrer\">{address}</a>")
        }
        Span::Code(name) | Span::Link(name) => element("code", &escape(name)),
    }
}

fn element(tag: &str, inner_html: &str) -> String {
    format!("<{tag}>{inner_html}</{tag}>")
}
