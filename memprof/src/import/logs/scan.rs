//! Passes each line of a log to the readers that look for something in it.

use std::borrow::Cow;
use std::io::{BufRead, Read as _};
use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;

use super::job_log::JobLog;
use super::patterns::pattern;
use super::smi_table::SmiTable;
use super::{job_events, smi_events};
use crate::model::Event;

/// A longer line is read in pieces.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// The events of each trace. `None` if the log has nothing about GPU memory.
pub fn read(mut input: impl BufRead) -> Result<Option<Vec<Vec<Event>>>> {
    let (mut job, mut smi) = (JobLog::default(), SmiTable::default());
    let (mut buffer, mut number) = (Vec::new(), 0);
    while (&mut input).take(MAX_LINE_BYTES).read_until(b'\n', &mut buffer)? > 0 {
        let text = String::from_utf8_lossy(&buffer);
        number += 1;
        // A progress bar ends its lines with a carriage return, and so does an old Mac.
        for line in without_colors(&text).split(['\r', '\n']).filter(|it| !it.trim().is_empty()) {
            job.add_line(line);
            smi.add_line(line, number, text.ends_with(['\r', '\n']));
        }
        buffer.clear();
    }
    job.finish();
    if !job.processes.is_empty() {
        return Ok(Some(job_events::traces(job)));
    }
    if job.has_bare_oom {
        bail!(
            "it has an out-of-memory error, but not the figures of PyTorch's allocator. Give the \
             whole message if it was cut, or run the job under `memprof run -- COMMAND`"
        );
    }
    smi.finish()?.map(|log| Ok(vec![smi_events::events(log)?])).transpose()
}

fn without_colors(text: &str) -> Cow<'_, str> {
    static COLOR: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:\x1b|\\u001b|\\x1b)\[[0-9;]*m"));
    COLOR.replace_all(text, "")
}
