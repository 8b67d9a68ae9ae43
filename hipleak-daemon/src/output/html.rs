//! What the daemon's page and the HTML report share.

use super::words;
use crate::model::State;
use crate::text;

/// Makes any text safe in an element or a quoted attribute.
pub fn escape(text: &str) -> String {
    text::printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

/// Escapes a sentence, and shows what it has between backticks as code.
pub fn prose(sentence: &str) -> String {
    let piece = |(piece, is_code)| {
        if is_code {
            format!("<code>{}</code>", escape(piece))
        } else {
            escape(piece)
        }
    };
    words::pieces(sentence).into_iter().map(piece).collect()
}

pub fn badge(state: State) -> String {
    format!("<span class=\"badge {0}\">{0}</span>", state.name())
}

/// A whole page. Its policy lets it load and run nothing, whatever its body may hold.
pub fn document(title: &str, body: &str) -> String {
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" \
         content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{}</title>\n<style>\n{}</style>\n</head>\n<body>\n<main>\n{body}</main>\n\
         </body>\n</html>\n",
        escape(title),
        include_str!("style.css"),
    )
}
