//! Numbers, names and tables as text.

use comfy_table::{CellAlignment, Table, presets};

use crate::model::Frame;
pub use crate::model::words::{count, counted, duration, percent, shortened, size};

pub const UNKNOWN: &str = "-";
pub(super) const WRAP_COLUMNS: usize = 96;

pub fn bytes(bytes: Option<u64>) -> String {
    bytes.map_or(UNKNOWN.into(), size)
}

pub fn signed_bytes(size: i64) -> String {
    format!("{}{}", if size < 0 { "-" } else { "" }, bytes(Some(size.unsigned_abs())))
}

/// A horizontal bar, which is never empty for a share above zero.
pub fn bar(share: f64, width: usize) -> String {
    let eighths = (share.clamp(0.0, 1.0) * 8.0 * width as f64).ceil() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

/// Escapes control and bidirectional characters, so that a job's text cannot drive the terminal,
/// and the two other characters that XML forbids.
pub fn plain(text: &str) -> String {
    let reorders_text = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let escape = |c: char| {
        if c.is_control() || reorders_text(c) || matches!(c, '\u{fffe}' | '\u{ffff}') {
            c.escape_default().to_string()
        } else {
            c.to_string()
        }
    };
    text.chars().map(escape).collect()
}

/// A path that can be pasted into a shell.
pub(super) fn quoted(path: &str) -> String {
    let safe = if cfg!(windows) { r"\/._-+:" } else { "/._-+:,=@%" };
    match plain(path) {
        path if path.chars().all(|c| c.is_alphanumeric() || safe.contains(c)) => path,
        // cmd.exe knows only double quotes, which no name on Windows can hold.
        path if cfg!(windows) => format!("\"{path}\""),
        path => format!("'{}'", path.replace('\'', r"'\''")),
    }
}

/// A frame as `file:line in function`, escaped for a terminal.
pub(super) fn location(frame: &Frame) -> String {
    plain(&frame.location())
}

/// A frame as `file:line`, or with its function if it has no line.
pub(super) fn place(frame: &Frame) -> String {
    let function = frame.function.clone().filter(|_| frame.line.is_none());
    location(&Frame { function, ..frame.clone() })
}

/// Wraps `text` into indented lines, each ending in a newline.
pub fn wrapped(text: &str, indent: usize) -> String {
    hanging(&" ".repeat(indent), text)
}

/// Wraps `text` after `label`, with the later lines indented as far.
pub(super) fn hanging(label: &str, text: &str) -> String {
    fill(label, plain(text).split(' '))
}

/// Like [`hanging`], for a list that breaks only after its commas.
pub(super) fn unbroken(label: &str, items: &[String]) -> String {
    let comma = |index| if index + 1 < items.len() { "," } else { "" };
    fill(label, items.iter().enumerate().map(|(index, item)| plain(item) + comma(index)))
}

fn fill(label: &str, words: impl Iterator<Item = impl AsRef<str>>) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        let word = word.as_ref();
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < WRAP_COLUMNS => {
                *line += &format!(" {word}")
            }
            Some(_) => lines.push(" ".repeat(label.chars().count()) + word),
            None => lines.push(format!("{label}{word}")),
        }
    }
    lines.join("\n") + "\n"
}

/// As in `a, b and c`.
pub(super) fn listed(items: &[String]) -> String {
    match items {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => items.concat(),
    }
}

/// A command without its program's directory, cut to `max_chars`.
pub fn command(command: &str, max_chars: usize) -> String {
    let program_end = command.find(' ').unwrap_or(command.len());
    let name_start = command[..program_end].rfind('/').map_or(0, |slash| slash + 1);
    shortened(&plain(&command[name_start..]), max_chars)
}

/// A borderless table, indented by two. The columns in `text_columns` are aligned left, and the rest right.
pub fn table(
    header: &[&str],
    text_columns: &[usize],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((2, 0));
        column.set_cell_alignment(if text_columns.contains(&index) {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt() + "\n"
}

/// One bar per value, scaled from zero to the highest. An unknown value is a gap.
pub fn sparkline(values: &[Option<u64>]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let highest = values.iter().flatten().max().map_or(1, |&highest| highest.max(1)) as f64;
    values
        .iter()
        .map(|value| {
            value.map_or(' ', |value| BARS[(value as f64 / highest * 7.0).round() as usize])
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_cannot_drive_the_terminal() {
        assert_eq!(
            command("/usr/bin/python \u{1b}[2Jé\n/a\u{202e}", 80),
            "python \\u{1b}[2Jé\\n/a\\u{202e}"
        );
        assert_eq!(command("träin --epochs", 4), "trä…");
    }

    #[test]
    fn every_character_comes_out_as_ones_that_xml_allows() {
        let is_allowed =
            |c| matches!(c, ' '..='\u{d7ff}' | '\u{e000}'..='\u{fffd}' | '\u{10000}'..);
        let all: String = ('\0'..=char::MAX).collect();
        assert_eq!(plain(&all).chars().find(|&c| !is_allowed(c)), None);
    }

    #[test]
    fn a_bar_rounds_up_to_eighths_and_stops_at_its_width() {
        assert_eq!(
            [0.0, 0.001, 0.5, 0.53, 7.0].map(|share| bar(share, 4)),
            ["", "▏", "██", "██▏", "████"]
        );
    }

    #[test]
    fn a_sparkline_leaves_a_gap_for_an_unknown_value() {
        assert_eq!(sparkline(&[Some(0), None, Some(30), Some(70)]), "▁ ▄█");
    }

    #[test]
    fn text_wraps_at_96_columns_including_the_indent() {
        let line = ["word"; 19].join(" ");
        assert_eq!(wrapped(&format!("{line} next"), 2), format!("  {line}\n  next\n"));
    }

    #[test]
    fn counts_are_grouped() {
        assert_eq!([0, 999, 1000, 1_234_567].map(count), ["0", "999", "1,000", "1,234,567"]);
    }
}
