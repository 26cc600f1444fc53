//! Finds the measurements in a directory that gpu-memory-profiler or stormlog wrote.

use std::fs;
use std::path::{Path, PathBuf};

/// The file that stands for a bundle or a sink, if `dir` is one.
pub fn main_file(dir: &Path) -> Option<PathBuf> {
    let named =
        ["events.json", "telemetry_timeline.json", "manifest.json"].map(|name| dir.join(name));
    let is_export = |path: &PathBuf| {
        path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"memory_profile"))
            && path.extension().is_some_and(|it| it == "json")
    };
    let exports = fs::read_dir(dir).ok()?.flatten().map(|entry| entry.path()).filter(is_export);
    named.into_iter().find(|path| path.is_file()).or_else(|| exports.max())
}
