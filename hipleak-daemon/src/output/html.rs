//! What the daemon's page and the HTML report share.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{Severity, words};
use crate::text;

/// A sentence, with what it has between backticks as code.
pub fn prose(sentence: &str) -> Markup {
    html! {
        @for (piece, is_code) in words::pieces(&text::printable(sentence)) {
            @if is_code { code { (piece) } } @else { (piece) }
        }
    }
}

pub fn badge(severity: Severity) -> Markup {
    html! { span.badge.(severity.name()) { (severity.name()) } }
}

/// A whole page. Its policy lets it load and run nothing, whatever its body may hold.
pub fn document(title: &str, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { main { (body) } }
        }
    };
    page.into_string() + "\n"
}
