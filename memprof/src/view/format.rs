//! Numbers, names and tables as text.

use comfy_table::{CellAlignment, Table, presets};

pub use crate::model::words::{count, counted, duration, percent, shortened, size};

pub const UNKNOWN: &str = "-";
const WIDTH: usize = 96;

pub fn bytes(bytes: Option<u64>) -> String {
    bytes.map_or(UNKNOWN.into(), size)
}

pub fn signed_bytes(size: i64) -> String {
    format!("{}{}", if size < 0 { "-" } else { "" }, bytes(Some(size.unsigned_abs())))
}

/// Never empty for a share above zero.
pub fn bar(share: f64, width: usize) -> String {
    let eighths = (share.clamp(0.0, 1.0) * 8.0 * width as f64).ceil() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

/// Text from a traced process, made harmless to a terminal.
pub fn plain(text: &str) -> String {
    let reorders_text = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let escape = |c: char| {
        if c.is_control() || reorders_text(c) {
            c.escape_default().to_string()
        } else {
            c.to_string()
        }
    };
    text.chars().map(escape).collect()
}

/// As indented lines, each with its end.
pub fn wrapped(text: &str, indent: usize) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in plain(text).split(' ') {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < WIDTH => {
                *line += &format!(" {word}")
            }
            _ => lines.push(" ".repeat(indent) + word),
        }
    }
    lines.join("\n") + "\n"
}

/// A command with its program's folder left out, to fit a line.
pub fn command(command: &str, most: usize) -> String {
    let program_end = command.find(' ').unwrap_or(command.len());
    let name_start = command[..program_end].rfind('/').map_or(0, |slash| slash + 1);
    shortened(&plain(&command[name_start..]), most)
}

/// Indented by two. The columns in `text_columns` are aligned left, and the rest right.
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

/// From zero to the highest value; a gap where it is unknown.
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
    fn counts_are_grouped() {
        assert_eq!([0, 999, 1000, 1_234_567].map(count), ["0", "999", "1,000", "1,234,567"]);
    }
}
