//! Collects PyTorch's messages from a job's output, in which the lines of several ranks may mix.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::memory_summary::{self, MemorySummary};
use super::oom_message::{self, OomMessage, START};
use super::patterns::pattern;
use super::traceback::{FRAME, Traceback};
use crate::model::Frame;

const MAX_WRITERS: usize = 4096;
const MAX_READINGS: usize = 1_000_000;
/// A message that is wrapped at 40 columns, and lists many processes, has fewer.
const MAX_MESSAGE_LINES: usize = 40;
const MAX_MESSAGE_CHARS: usize = 16 << 10;

/// The prefixes of torch.distributed, torchrun and `srun --label`, the best first, and of Ray and vLLM.
static RANK: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^.*\[rank([0-9]+)\]|^.*\[default([0-9]+)\]:|^ *([0-9]+): "));
static PID: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\([^()]*pid=([0-9]+)"));
static PREFIX: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\[(?:rank|default)[0-9]+\]:?|^ *[0-9]+: |^\([^()]*pid=[^()]*\)"));
static BARE_OOM: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        "(?:CUDA|HIP) error: out of memory|OOM when allocating|RESOURCE_EXHAUSTED|_ALLOC_FAILED",
    )
});

static HOST_OOM: LazyLock<Regex> =
    LazyLock::new(|| pattern("oom[-_]kill|DefaultCPUAllocator: (?:can't allocate|not enough)"));

/// Who wrote a line, as far as its prefix says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Writer {
    pub rank: Option<u32>,
    pub pid: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reading {
    /// With the stack of its traceback, innermost first.
    Oom(OomMessage, Vec<Frame>),
    Summary(MemorySummary),
}

#[derive(Default)]
pub struct JobLog {
    /// Each reading has its number in the log.
    pub processes: BTreeMap<Writer, Vec<(usize, Reading)>>,
    /// An OOM's message has no figures, or has lost some.
    pub has_bare_oom: bool,
    pub has_host_oom: bool,
    /// The log has more readings or writers than are kept.
    pub is_cut: bool,
    readings: usize,
    /// The writers that are in the middle of something.
    open: BTreeMap<Writer, Open>,
}

#[derive(Default)]
struct Open {
    traceback: Traceback,
    summary: Option<MemorySummary>,
    message: Option<PartialMessage>,
}

struct PartialMessage {
    text: String,
    lines: usize,
    stack: Vec<Frame>,
}

impl Writer {
    fn of(line: &str) -> Self {
        let number = |pattern: &Regex| {
            pattern.captures(line)?.iter().skip(1).flatten().next()?.as_str().parse::<u64>().ok()
        };
        Self { rank: number(&RANK).and_then(|it| it.try_into().ok()), pid: number(&PID) }
    }
}

impl JobLog {
    pub fn add_line(&mut self, line: &str) {
        self.has_bare_oom |= BARE_OOM.is_match(line);
        self.has_host_oom |= HOST_OOM.is_match(line);
        let has_row = memory_summary::may_have_row(line);
        if self.open.is_empty() && !has_row && !START.is_match(line) && !FRAME.is_match(line) {
            return;
        }
        let writer = Writer::of(line);
        let mut open = self.open.remove(&writer).unwrap_or_default();
        if has_row {
            for summary in memory_summary::add_line(&mut open.summary, line) {
                self.add(writer, Reading::Summary(summary));
            }
        }
        // Ranks that fail together can share a line.
        let starts: Vec<_> =
            START.find_iter(line).map(|it| it.start()).chain([line.len()]).collect();
        self.continue_message(writer, &mut open, &line[..starts[0]]);
        for &[start, end] in starts.array_windows() {
            self.has_bare_oom = true;
            let stack = open.traceback.take(&line[..start]);
            open.message = Some(PartialMessage { text: String::new(), lines: 0, stack });
            self.continue_message(writer, &mut open, &line[start..end]);
        }
        open.traceback.add_line(line);
        let is_open = open.traceback.is_open() || open.summary.is_some() || open.message.is_some();
        if is_open && self.open.len() < MAX_WRITERS {
            self.open.insert(writer, open);
        }
    }

    pub fn finish(&mut self) {
        for (writer, open) in std::mem::take(&mut self.open) {
            open.summary.into_iter().for_each(|it| self.add(writer, Reading::Summary(it)));
        }
        // Only errors get a rank's prefix, so the only rank also printed the rest.
        if self.processes.len() == 2
            && let Some(plain) = self.processes.remove(&Writer::default())
            && let Some(readings) = self.processes.values_mut().next()
        {
            readings.extend(plain);
            readings.sort_by_key(|it| it.0);
        }
    }

    fn continue_message(&mut self, writer: Writer, open: &mut Open, text: &str) {
        let Some(mut partial) = open.message.take() else { return };
        let text = PREFIX.replace_all(text, "");
        partial.text.extend(oom_message::squeezed(&text).take(MAX_MESSAGE_CHARS));
        partial.lines += 1;
        match oom_message::parse(&partial.text) {
            Some(message) => self.add(writer, Reading::Oom(message, partial.stack)),
            None if partial.lines < MAX_MESSAGE_LINES && partial.text.len() < MAX_MESSAGE_CHARS => {
                open.message = Some(partial)
            }
            None => {}
        }
    }

    fn add(&mut self, writer: Writer, reading: Reading) {
        if matches!(reading, Reading::Summary(MemorySummary { allocated: None, .. })) {
            return;
        }
        if self.readings == MAX_READINGS
            || self.processes.len() == MAX_WRITERS && !self.processes.contains_key(&writer)
        {
            return self.is_cut = true;
        }
        // An error is often logged, and then printed again with its traceback as it ends the job.
        let writers = [writer, Writer::default()];
        for (_, readings) in
            self.processes.iter_mut().filter(|it| writers.contains(it.0) || writer == writers[1])
        {
            if let (Some((_, Reading::Oom(last, known))), Reading::Oom(message, stack)) =
                (readings.last_mut(), &reading)
                && last == message
            {
                if known.is_empty() {
                    known.clone_from(stack);
                }
                return;
            }
        }
        self.readings += 1;
        self.processes.entry(writer).or_default().push((self.readings, reading));
    }
}
