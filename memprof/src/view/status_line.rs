//! The live status line at the bottom of a terminal.
//!
//! Under `run` the job writes to the same terminal, progress bars and all. So the line takes the
//! last row out of the scrolling region, and never touches the rest.

use std::io::{self, IsTerminal as _, Write as _};

use terminal_size::{Height, Width, terminal_size_of};

use super::format::shortened;

const SAVE_CURSOR: &str = "\x1b7";
const RESTORE_CURSOR: &str = "\x1b8";
const CLEAR_ROW: &str = "\x1b[2K";

/// The last row of the terminal on standard error. Dropping it gives the row back.
pub struct StatusLine(ReservedRow);

impl StatusLine {
    /// `None` unless standard error is a terminal that understands escape sequences.
    pub fn new() -> Option<Self> {
        let is_capable = std::env::var("TERM").is_ok_and(|term| !term.is_empty() && term != "dumb");
        (is_capable && io::stderr().is_terminal()).then_some(Self(ReservedRow(None)))
    }

    /// Call this only from the terminal's foreground process group: a background job would draw
    /// over the shell.
    pub fn show(&mut self, text: &str) {
        if let Some((Width(columns), Height(rows @ 3..))) = terminal_size_of(io::stderr()) {
            let _ = io::stderr().write_all(self.0.draw(text, columns, rows).as_bytes());
        }
    }

    /// Erases the line and restores the scrolling region.
    pub fn clear(&mut self) {
        let _ = io::stderr().write_all(self.0.release().as_bytes());
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.clear();
    }
}

/// The row that is outside the scrolling region, if any. Its methods return escape sequences.
struct ReservedRow(Option<u16>);

impl ReservedRow {
    fn draw(&mut self, text: &str, columns: u16, rows: u16) -> String {
        let mut sequence = String::new();
        if self.0 != Some(rows) {
            sequence += &self.release();
            // Moving down and up again scrolls once if the cursor is on the last row.
            sequence += &format!("\x1bD\x1b[A{SAVE_CURSOR}\x1b[1;{}r{RESTORE_CURSOR}", rows - 1);
            self.0 = Some(rows);
        }
        let text = shortened(text, usize::from(columns).saturating_sub(1));
        sequence
            + &format!(
                "{SAVE_CURSOR}\x1b[{rows};1H\x1b[0m{CLEAR_ROW}\x1b[7m{text}\x1b[0m{RESTORE_CURSOR}"
            )
    }

    fn release(&mut self) -> String {
        let release = |row| format!("{SAVE_CURSOR}\x1b[r\x1b[{row};1H{CLEAR_ROW}{RESTORE_CURSOR}");
        self.0.take().map(release).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::ReservedRow;

    #[test]
    fn the_scrolling_region_is_set_once_and_the_text_is_cut_to_the_width() {
        let mut row = ReservedRow(None);
        assert!(row.draw("first", 80, 24).contains("\x1b[1;23r"));
        assert_eq!(
            row.draw("0123456789", 6, 24),
            "\x1b7\x1b[24;1H\x1b[0m\x1b[2K\x1b[7m0123…\x1b[0m\x1b8"
        );
    }

    #[test]
    fn a_resize_releases_the_old_row_and_reserves_the_new_one() {
        let mut row = ReservedRow(Some(24));
        let sequence = row.draw("text", 80, 40);
        assert!(sequence.starts_with("\x1b7\x1b[r\x1b[24;1H\x1b[2K\x1b8"));
        assert!(sequence.contains("\x1b[1;39r"));
        assert_eq!(row.release(), "\x1b7\x1b[r\x1b[40;1H\x1b[2K\x1b8");
        assert_eq!(row.release(), "");
    }
}
