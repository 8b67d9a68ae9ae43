//! Makes untrusted names safe to show, and figures easy to read.

/// Turns bytes that a traced process controls into one line of inert text.
///
/// Control and direction-changing characters become escapes such as `\n`, and invalid UTF-8
/// becomes `\xff`. Applying it twice changes nothing more. HTML and Markdown need their own
/// escaping on top.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() || reorders_text(c) {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

fn reorders_text(c: char) -> bool {
    matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A whole number with thousands separators: `142,909`.
pub fn count(value: f64) -> String {
    let digits = format!("{:.0}", value.abs());
    let mut text = String::from(if value <= -0.5 { "-" } else { "" });
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index) % 3 == 0 {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// A size in binary units: `1.5 GiB`.
pub fn bytes(value: f64) -> String {
    let (mut scaled, mut unit) = (value, "B");
    for larger in ["KiB", "MiB", "GiB", "TiB"] {
        if scaled.abs() >= 1024.0 {
            (scaled, unit) = (scaled / 1024.0, larger);
        }
    }
    let decimals = usize::from(unit != "B" && scaled.abs() < 100.0);
    format!("{scaled:.decimals$} {unit}")
}

/// A span in its most readable unit: `45 s`, `12 min`, `3.5 h`, `2.0 days`.
pub fn duration(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.1} days", seconds / 86_400.0),
    }
}

/// A rate per second, minute or hour, whichever keeps it above ten: `4,300/s`, `12/min`.
pub fn rate(per_second: f64, amount: fn(f64) -> String) -> String {
    let (seconds, unit) = [(1.0, "s"), (60.0, "min")]
        .into_iter()
        .find(|(seconds, _)| (per_second * seconds).abs() >= 10.0)
        .unwrap_or((3600.0, "h"));
    format!("{}/{unit}", amount(per_second * seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_names_become_one_inert_line() {
        let shown = printable(b"a\"\n\x1b[2J<b>\xff\xe2\x80\xae\xc3\xa9");
        assert_eq!(shown, "a\"\\n\\u{1b}[2J<b>\\xff\\u{202e}\u{e9}");
        assert_eq!(printable(&shown), shown);
    }

    #[test]
    fn figures_read_as_people_write_them() {
        assert_eq!(
            [0.0, 999.0, 142_909.0, -1000.0].map(count),
            ["0", "999", "142,909", "-1,000"]
        );
        assert_eq!(
            [212.0, 1536.0, 3e8].map(bytes),
            ["212 B", "1.5 KiB", "286 MiB"]
        );
        assert_eq!(
            [45.0, 720.0, 12_600.0].map(duration),
            ["45 s", "12 min", "3.5 h"]
        );
        assert_eq!(
            [4300.0, 0.2, 0.01].map(|r| rate(r, count)),
            ["4,300/s", "12/min", "36/h"]
        );
    }
}
