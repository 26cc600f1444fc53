//! Imports other tools' files: PyTorch's snapshots, profiler traces and messages, nvidia-smi's
//! logs, and the files of `gpu-memory-profiler`. The content decides which a file is.

mod detect;
mod legacy;
mod logs;
mod number;
mod profiler;
mod session;
mod snapshot;
mod stacks;
#[cfg(test)]
mod testing;
mod trace;

use std::fs::File;
use std::path::Path;

use anyhow::{Result, anyhow, bail};

pub use self::detect::is_text;
pub(crate) use self::detect::{Content, from_reader, is_importable, is_legacy};
pub use self::legacy::main_file;
pub(crate) use self::trace::ImportedTrace;
use crate::model::Event;

pub fn may_hold_samples(path: &Path) -> bool {
    has_extension(path, &["csv", "json", "jsonl"]) && is_text(path)
}

/// Whether a file in a directory is worth a try.
pub(crate) fn may_be_importable(path: &Path) -> bool {
    let extensions = ["csv", "json", "jsonl", "pickle", "pkl", "gz", "log", "out", "err"];
    has_extension(path, &extensions) && is_importable(path)
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let extension = path.extension().unwrap_or_default();
    extensions.iter().any(|it| extension.eq_ignore_ascii_case(it))
}

/// The events of each host in the file or, for a job's log, of each process.
pub fn read(path: &Path) -> Result<Vec<Vec<Event>>> {
    let read = || {
        // A pipe might never end.
        anyhow::ensure!(path.metadata()?.is_file(), "it is not a regular file");
        match from_reader(path, File::open(path)?)? {
            Content::Traces(traces) => {
                Ok(traces.into_iter().map(ImportedTrace::into_events).collect())
            }
            Content::Recording(_) => bail!("it is a recording, which `recording::read` opens"),
        }
    };
    read().map_err(|error: anyhow::Error| anyhow!("cannot read {}: {error:#}", path.display()))
}
