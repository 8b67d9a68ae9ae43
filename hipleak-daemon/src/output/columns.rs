//! Fits text to the columns of a terminal.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// How many columns text takes. Terminals disagree on emoji sequences, so this is the most.
pub fn width(text: &str) -> usize {
    let one_by_one = text.chars().filter_map(UnicodeWidthChar::width).sum();
    text.width().max(one_by_one)
}

/// The longest start of `text` that fits, and the rest.
fn split(text: &str, columns: usize) -> (&str, &str) {
    let ends: Vec<_> = text
        .char_indices()
        .map(|(at, c)| at + c.len_utf8())
        .collect();
    let fitting = ends.partition_point(|&end| width(&text[..end]) <= columns);
    text.split_at(ends[..fitting].last().copied().unwrap_or(0))
}

/// The text, cut short with an ellipsis if it does not fit.
pub fn clip(text: &str, columns: usize) -> String {
    if width(text) <= columns {
        return text.to_owned();
    }
    format!("{}…", split(text, columns.saturating_sub(1)).0)
}

/// The spaces that fill `columns` beside `text`.
pub fn padding(text: &str, columns: usize) -> String {
    " ".repeat(columns.saturating_sub(width(text)))
}

/// Lines of columns that are aligned left.
pub fn table<const N: usize>(
    headings: [String; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [headings].into_iter().chain(rows).collect();
    let widest = |column: usize| rows.iter().map(|row| width(&row[column])).max();
    let widths: [usize; N] = std::array::from_fn(|column| widest(column).unwrap_or(0) + 2);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths);
        let padded = cells.flat_map(|(cell, width)| [cell.clone(), padding(cell, width)]);
        padded.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Breaks text into lines at its spaces, and inside a word that is longer than a line.
pub fn wrap(text: &str, columns: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for mut word in text.split(' ').filter(|word| !word.is_empty()) {
        match lines.last_mut() {
            Some(line) if width(line) + 1 + width(word) <= columns => line.extend([" ", word]),
            _ => {
                while !word.is_empty() {
                    // No character is so wide that nothing would be taken.
                    let (start, rest) = split(word, columns.max(4));
                    lines.push(start.to_owned());
                    word = rest;
                }
            }
        }
    }
    lines
}

#[test]
fn wide_characters_count_twice() {
    assert_eq!(clip("漏れ漏れ", 6), "漏れ…");
    assert_eq!(clip("漏れ漏れ", 8), "漏れ漏れ");
    assert_eq!(wrap("a b 漏れ漏れ c", 7), ["a b", "漏れ漏", "れ c"]);
}
