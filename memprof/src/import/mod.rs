//! Imports the files of `gpu-memory-profiler` and `stormlog`, also as a spreadsheet or an editor
//! has saved them. The content decides the layout, and what cannot be read exactly is rejected.

mod bundle;
mod document;
mod events;
mod layouts;
mod number;
mod table;

use std::path::Path;

use anyhow::{Result, anyhow};

pub use self::bundle::main_file;
pub use self::document::is_text;
use crate::model::Event;

pub fn may_hold_samples(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["csv", "json", "jsonl"].iter().any(|it| extension.eq_ignore_ascii_case(it)) && is_text(path)
}

/// The events of each host in the file.
pub fn read(path: &Path) -> Result<Vec<Vec<Event>>> {
    let read = || from_bytes(path, &document::read_bytes(path)?);
    read().map_err(|error| anyhow!("cannot read {}: {error:#}", path.display()))
}

/// A bundle's other files are looked for beside `path`.
pub(crate) fn from_bytes(path: &Path, bytes: &[u8]) -> Result<Vec<Vec<Event>>> {
    let value = document::parse(&document::decode(path, bytes))?;
    events::from_contents(layouts::read(path, value)?)
}

#[cfg(test)]
mod tests;
