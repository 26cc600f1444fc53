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
        // Text that was copied from a web page has no-break spaces.
        let text = String::from_utf8_lossy(&buffer).replace('\u{a0}', " ");
        number += 1;
        let is_whole = text.ends_with(['\r', '\n']);
        let text = messages_in_json(&text).unwrap_or(text);
        // A progress bar ends its lines with a carriage return, and so does an old Mac.
        for line in without_colors(&text).split(['\r', '\n']).filter(|it| !it.trim().is_empty()) {
            job.add_line(line);
            smi.add_line(line, number, is_whole);
        }
        buffer.clear();
    }
    job.finish();
    let (has_bare_oom, has_host_oom) = (job.has_bare_oom, job.has_host_oom);
    let mut traces = job_events::traces(job);
    let notes = Vec::from_iter(
        (has_bare_oom && traces.is_empty())
            .then(|| "The log also has an out-of-memory error, with no figures.".into()),
    );
    match smi.finish().and_then(|log| log.map(|it| smi_events::events(it, notes)).transpose()) {
        Ok(events) => traces.extend(events),
        Err(error) if traces.is_empty() && !has_bare_oom && !has_host_oom => return Err(error),
        // A job's log often opens with nvidia-smi's table.
        Err(error) => log::debug!("nvidia-smi's output is left out: {error:#}"),
    }
    match traces.is_empty() {
        true if has_bare_oom => bail!(
            "it has an out-of-memory error, but not the figures of PyTorch's allocator. Give the \
             whole message if it was cut, or run the job under `memprof run -- COMMAND`"
        ),
        true if has_host_oom => bail!(
            "the job ran out of the host's memory, of which its log has no figures. Run it under \
             `memprof run -- COMMAND`"
        ),
        is_empty => Ok((!is_empty).then_some(traces)),
    }
}

/// The text in a line of a JSON log, such as Docker's, if it may have a traceback.
fn messages_in_json(line: &str) -> Option<String> {
    (line.starts_with('{') && (line.contains("\\n") || line.contains("\\\""))).then_some(())?;
    let fields: serde_json::Map<_, _> = serde_json::from_str(line).ok()?;
    // A message that is nested is still found in the line as it is.
    fields.values().all(|it| !it.is_object() && !it.is_array()).then_some(())?;
    let texts = fields.values().filter_map(|it| it.as_str()).filter(|it| it.contains(' '));
    Some(Vec::from_iter(texts).join("\n"))
}

fn without_colors(text: &str) -> Cow<'_, str> {
    static COLOR: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:\x1b|\\u001b|\\x1b)\[[0-9;]*m"));
    COLOR.replace_all(text, "")
}
