//! Imports the files of `gpu-memory-profiler` and `stormlog`, also as a spreadsheet or an editor
//! has saved them. The content decides the layout, and what cannot be read exactly is rejected.

mod bundle;
mod document;
mod events;
mod layouts;
mod table;

use std::path::Path;

use anyhow::Result;

pub use self::bundle::main_file;
pub use self::document::{is_json, read_all};
pub use self::table::has_header;
use crate::model::Event;

/// Whether a file that starts so names a measurement as one of the layouts does.
pub fn has_keys(start: &str) -> bool {
    let start = start.to_lowercase();
    let mut keys = table::KEY_COLUMNS.iter().chain(&["memory_usage", "timestamps"]);
    keys.any(|key| start.contains(&format!("\"{key}\"")))
}

/// The events of each host. A bundle's other files are looked for beside `path`.
pub fn from_bytes(path: &Path, bytes: &[u8]) -> Result<Vec<Vec<Event>>> {
    let value = document::parse(&document::decode(path, bytes))?;
    events::from_contents(layouts::read(path, value)?)
}

#[cfg(test)]
mod tests;
