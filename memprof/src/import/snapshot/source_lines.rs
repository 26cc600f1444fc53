//! The text of a frame's line, if its file is on this machine and older than the snapshot.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use rustc_hash::FxHashMap;

use crate::model::Frame;
use crate::model::words::shortened;

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_FILES: usize = 512;
const MAX_LINE_CHARS: usize = 200;

pub struct SourceLines {
    /// A file that has changed since then may have other lines.
    recorded: Option<SystemTime>,
    files: FxHashMap<String, Option<String>>,
}

impl SourceLines {
    pub fn new(recorded: Option<SystemTime>) -> Self {
        Self { recorded, files: FxHashMap::default() }
    }

    pub fn text_of(&mut self, frame: &Frame) -> Option<String> {
        let (file, line, recorded) = (frame.file.as_ref()?, frame.line?, self.recorded?);
        if !self.files.contains_key(file) && self.files.len() < MAX_FILES {
            self.files.insert(file.clone(), read(Path::new(file), recorded));
        }
        let text = self.files.get(file)?.as_ref()?.lines().nth(line as usize - 1)?;
        Some(shortened(text.trim(), MAX_LINE_CHARS))
    }
}

/// A snapshot can name any path, so only Python's files are read, and none over a Windows share.
fn read(path: &Path, recorded: SystemTime) -> Option<String> {
    let is_source = |it: &Path| it.extension().is_some_and(|it| it == "py");
    let path = Some(path).filter(|it| cfg!(unix) && it.is_absolute() && is_source(it))?;
    let path = path.canonicalize().ok().filter(|it| is_source(it))?;
    let metadata =
        fs::metadata(&path).ok().filter(|it| it.is_file() && it.len() <= MAX_FILE_BYTES)?;
    metadata.modified().ok().filter(|&it| it <= recorded)?;
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into())
}
