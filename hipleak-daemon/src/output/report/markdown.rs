//! Spells a report in Markdown that also reads well as plain text.
//!
//! Backslashes do not stop GitHub from making links and mentions, and they are hard to read. So
//! whatever could be taken for markup goes into a code span instead.

use super::document::{Block, Span, is_plain_https};
use crate::model::State;
use crate::output::{Severity, columns, plot, words};
use crate::text;

pub fn render(blocks: &[Block]) -> String {
    let blocks: Vec<_> = blocks.iter().filter_map(block).collect();
    blocks.join("\n\n") + "\n"
}

fn block(block: &Block) -> Option<String> {
    Some(match block {
        Block::Title(spans) => format!("# {}", line(spans)),
        Block::Heading(spans) => format!("## {}", line(spans)),
        Block::Paragraph(spans) => line(spans),
        Block::List(items) => {
            let items: Vec<_> = items
                .iter()
                .map(|item| format!("- {}", line(item).trim_end()))
                .collect();
            items.join("\n")
        }
        Block::Table {
            headings,
            text_columns,
            rows,
        } => table(headings, *text_columns, rows),
        Block::Verbatim(lines) => {
            let lines: Vec<_> = lines.iter().map(text::printable).collect();
            let lines = lines.join("\n");
            let fence = fence_for(&lines, 3);
            format!("{fence}text\n{lines}\n{fence}")
        }
        // A flat line of blocks says nothing that the table has not.
        Block::Plot {
            state: State::Stable,
            ..
        }
        | Block::FlameGraph(_) => return None,
        &Block::Plot {
            subject,
            history,
            unit,
            state,
        } => {
            let caption = plot::caption(history, unit)?;
            format!(
                "{} {subject}: {caption}",
                plot::sparkline(history, state, 24)
            )
        }
    })
}

fn table(headings: &[&str], text_columns: usize, rows: &[Vec<Span>]) -> String {
    let cell = |cell| span(cell).replace('|', "\\|");
    let mut rows: Vec<Vec<_>> = rows
        .iter()
        .map(|row| row.iter().map(cell).collect())
        .collect();
    rows.insert(
        0,
        headings.iter().map(|&heading| heading.to_owned()).collect(),
    );
    rows.insert(1, vec![String::new(); headings.len()]);
    for column in 0..headings.len() {
        let width = rows
            .iter()
            .map(|row| columns::width(&row[column]))
            .fold(3, usize::max);
        let is_text = column < text_columns;
        rows[1][column] = "-".repeat(width - 1) + if is_text { "-" } else { ":" };
        for cell in rows.iter_mut().map(|row| &mut row[column]) {
            let at = if is_text { cell.len() } else { 0 };
            cell.insert_str(at, &columns::padding(cell, width));
        }
    }
    let lines: Vec<_> = rows
        .iter()
        .map(|row| format!("| {} |", row.join(" | ")))
        .collect();
    lines.join("\n")
}

fn line(spans: &[Span]) -> String {
    spans.iter().map(span).collect()
}

fn span(span: &Span) -> String {
    match span {
        Span::Prose(sentences) => prose(&text::printable(sentences)),
        Span::Label(label) => format!("**{label}:** "),
        Span::State(grave) if *grave >= Severity::Leaking => format!("**{}**", grave.name()),
        Span::State(state) => state.name().to_owned(),
        Span::Link(address) if is_plain_https(address) => format!("<{address}>"),
        Span::Code(name) | Span::Link(name) => code(&text::printable(name)),
    }
}

fn prose(sentences: &str) -> String {
    let pieces = words::pieces(sentences);
    // Two code spans that touch would run their backticks together, and both come undone.
    let mut text = String::new();
    let mut append = |piece: &str| {
        if text.ends_with('`') && piece.starts_with('`') {
            text.push(' ');
        }
        text.push_str(piece);
    };
    for (piece, is_code) in pieces {
        if is_code {
            append(&code(piece));
        } else {
            append(&piece.split(' ').map(word).collect::<Vec<_>>().join(" "));
        }
    }
    text
}

/// A word as it is, if it is surely only a word, and else as code inside its punctuation.
fn word(word: &str) -> String {
    let start = word.trim_start_matches('(');
    let core = start.trim_end_matches(['.', ',', ';', ':', ')']);
    let plain = |c: char| c.is_alphanumeric() || ".,;'\"()+-/%?=≥≈×→".contains(c);
    let is_time = core.chars().all(|c| c.is_ascii_digit() || c == ':');
    let is_estimate = core
        .strip_prefix('~')
        .is_some_and(|rest| rest.chars().all(plain));
    if (core.chars().all(plain) || is_time || is_estimate) && !core.to_lowercase().contains("www.")
    {
        return word.to_owned();
    }
    let (before, after) = (&word[..word.len() - start.len()], &start[core.len()..]);
    format!("{before}{}{after}", code(core))
}

fn code(text: &str) -> String {
    let fence = fence_for(text, 1);
    let space = if text.is_empty() || text.contains('`') {
        " "
    } else {
        ""
    };
    format!("{fence}{space}{text}{space}{fence}")
}

/// More backticks than `text` has in a row.
fn fence_for(text: &str, least: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(least.max(longest + 1))
}
