//! Numbers, names and tables as text.

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};

pub const UNKNOWN: &str = "-";

pub fn bytes(bytes: Option<u64>) -> String {
    bytes.map_or(UNKNOWN.into(), |bytes| ByteSize(bytes).display().iec().to_string())
}

pub fn signed_bytes(size: i64) -> String {
    format!("{}{}", if size < 0 { "-" } else { "" }, bytes(Some(size.unsigned_abs())))
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// Never empty for a share above zero.
pub fn bar(share: f64, width: usize) -> String {
    let eighths = (share.clamp(0.0, 1.0) * 8.0 * width as f64).ceil() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

pub fn count(count: u64) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// "1 event", "2 events".
pub fn counted(number: u64, one: &str, many: &str) -> String {
    format!("{} {}", count(number), if number == 1 { one } else { many })
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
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

pub fn shortened(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        return text.to_owned();
    }
    text.chars().take(most.saturating_sub(1)).chain(['…']).collect()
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
