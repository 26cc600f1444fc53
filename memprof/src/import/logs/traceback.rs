//! The Python traceback that precedes an error's message.

use std::sync::LazyLock;

use regex::Regex;

use super::patterns::pattern;
use crate::import::stacks::{MAX_FRAMES, portable_path};
use crate::model::Frame;
use crate::model::words::shortened;

/// A frame has its source and its carets, which may take several lines each.
const MAX_LINES_TO_ERROR: usize = 16;
const MAX_TEXT_CHARS: usize = 200;

/// A frame as Python prints it, and as IPython prints a file's and a cell's, and as rich and `pytest --tb=short` do.
pub static FRAME: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r#"File "([^"]+)", line ([0-9]+), in (\S+)"#,
        r"|File (\S+):([0-9]+), in ([^\s(]+)",
        r"|Cell (In ?\[[0-9]+\]), line ([0-9]+)(?:, in ([^\s(]+))?",
        r"|([^\s│]+\.py):([0-9]+):? in (\S+)",
    ))
});

#[derive(Default)]
pub struct Traceback {
    /// Outermost first.
    frames: Vec<Frame>,
    /// Where the last frame starts on its line, after any logger's prefix.
    column: usize,
    lines_since_frame: usize,
}

impl Traceback {
    pub fn is_open(&self) -> bool {
        !self.frames.is_empty()
    }

    pub fn add_line(&mut self, line: &str) {
        if let Some(frame) = FRAME.captures(line) {
            let mut parts = frame.iter().skip(1).flatten().map(|it| it.as_str());
            let (file, line, function) = (parts.next(), parts.next(), parts.next());
            let frame_of_line = Frame {
                file: file.map(portable_path),
                line: line.and_then(|it| it.parse().ok()),
                function: Some(function.unwrap_or("<module>").into()),
                ..Frame::default()
            };
            self.frames.extend((self.frames.len() < MAX_FRAMES).then_some(frame_of_line));
            (self.column, self.lines_since_frame) = (frame.get_match().start(), 0);
            return;
        }
        self.lines_since_frame += 1;
        let Some(last) = self.frames.last_mut() else { return };
        let text = line.get(self.column..).unwrap_or_default();
        // IPython and rich show several lines, and mark this one.
        let marked = last
            .line
            .filter(|_| line.contains("-> ") || line.contains('❱'))
            .and_then(|it| line.split_once(&format!(" {it} ")));
        let marked = marked.map(|it| it.1.trim_matches([' ', '│']));
        let is_indented = text.starts_with("  ") && self.column >= 2;
        if let Some(source) =
            marked.or((is_indented && self.lines_since_frame == 1).then_some(text))
        {
            last.source = Some(shortened(source.trim(), MAX_TEXT_CHARS));
        }
        let has_ended = self.column >= 2
            && !text.starts_with("  ")
            && line.contains("Error")
            && !line.contains('│');
        if has_ended
            || self.lines_since_frame > MAX_LINES_TO_ERROR
            || line.contains("Traceback (most")
        {
            self.frames.clear();
        }
    }

    /// The stack of the error whose line starts with `prefix`, innermost first.
    pub fn take(&mut self, prefix: &str) -> Vec<Frame> {
        let frames = std::mem::take(&mut self.frames).into_iter().rev();
        frames.filter(|_| prefix.contains("Error")).collect()
    }
}
