//! One input's events, which can be played any number of times.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow};
use tempfile::{NamedTempFile, TempPath};

use super::cutoff::Cutoff;
use super::output;
use super::progress::progress_bar;
use crate::export::Sink;
use crate::import::{self, Content, ImportedTrace};
use crate::ledger::Ledger;
use crate::model::{Extension, Fact, Gap, Nanos, ProcessId};
use crate::recording;

/// A recording with fewer events is read too quickly to need a progress bar.
const MIN_EVENTS_FOR_PROGRESS: u64 = 2_000_000;
const EVENTS_PER_PROGRESS_UPDATE: u64 = 1 << 16;
/// A smaller file is imported too quickly to need one.
const MIN_BYTES_FOR_PROGRESS: u64 = 100 << 20;
pub const STANDARD_INPUT: &str = "-";

/// The events of one node over one stretch of time.
pub struct Trace {
    pub path: PathBuf,
    source: Source,
    /// An export replays a trace several times, and damage is worth one warning.
    has_warned: Cell<bool>,
    /// The trace ends just after this time.
    until: Option<Nanos>,
    /// A replay has met an event after [`Self::until`].
    was_cut: Cell<bool>,
}

enum Source {
    /// A recording is read from its file at each replay.
    Recording,
    /// The copy of a recording that was compressed, or came through a pipe.
    Unpacked(TempPath),
    Imported(ImportedTrace),
}

impl Trace {
    pub fn recording(path: &Path) -> Self {
        let (has_warned, until, was_cut) = Default::default();
        Self { path: path.into(), source: Source::Recording, has_warned, until, was_cut }
    }

    /// Opens any kind of file, a pipe or standard input.
    pub fn open(path: &Path) -> Result<Vec<Self>> {
        if path == Path::new(STANDARD_INPUT) {
            return Self::read(path, io::stdin().lock()).context("cannot read standard input");
        }
        if !import::is_importable(path) && !super::os::is_pipe(path) {
            return Ok(vec![Self::recording(path)]);
        }
        output::protect_input(path);
        let read = || {
            let file = File::open(path)?;
            let length = Some(file.metadata()?.len()).filter(|&it| it >= MIN_BYTES_FOR_PROGRESS);
            let bar = progress_bar(length, "bytes");
            let traces = Self::read(path, bar.wrap_read(file));
            bar.finish_and_clear();
            traces
        };
        read().map_err(|error| anyhow!("cannot read {}: {error:#}", path.display()))
    }

    fn read(path: &Path, input: impl Read) -> Result<Vec<Self>> {
        let trace = |source| Self { source, ..Self::recording(path) };
        match import::from_reader(path, input)? {
            Content::Traces(traces) => {
                Ok(traces.into_iter().map(Source::Imported).map(trace).collect())
            }
            Content::Recording(mut bytes) => {
                let mut copy =
                    NamedTempFile::new().context("cannot make a copy of it. Set TMPDIR")?;
                io::copy(&mut bytes, &mut copy)?;
                // The reader would wait for the writer of a file that has just changed.
                copy.as_file().set_modified(std::time::UNIX_EPOCH)?;
                Ok(vec![trace(Source::Unpacked(copy.into_temp_path()))])
            }
        }
    }

    /// The session's Unix time, if the file has times, and the time of its first event here.
    pub fn beginning(&self) -> (Option<u64>, Nanos) {
        let (mut first, mut has_times) = (None, true);
        match &self.source {
            Source::Recording => first = recording::first_event(&self.path),
            Source::Unpacked(copy) => first = recording::first_event(copy),
            Source::Imported(trace) => trace.play(&mut |event| {
                first.get_or_insert_with(|| event.clone());
                if let Some(Extension::Imported(file)) = event.as_fact().and_then(Extension::of) {
                    has_times = file.has_times;
                }
            }),
        }
        match first.as_ref().and_then(|it| Some((it.time, it.as_fact()?))) {
            Some((time, Fact::Session(session))) => (has_times.then_some(session.started), time),
            _ => (None, 0),
        }
    }

    pub fn until(self, time: Nanos) -> Self {
        Self { until: Some(time), ..self }
    }

    pub fn was_cut(&self) -> bool {
        self.was_cut.get()
    }

    pub fn play(&self, sink: &mut Sink) -> Result<()> {
        let Some(mut cutoff) = self.until.map(Cutoff::new) else { return self.play_all(sink) };
        self.play_all(&mut |event| cutoff.pass(event, sink))?;
        self.was_cut.set(cutoff.has_cut);
        Ok(())
    }

    fn play_all(&self, sink: &mut Sink) -> Result<()> {
        let file: &Path = match &self.source {
            Source::Recording => &self.path,
            Source::Unpacked(copy) => copy,
            Source::Imported(trace) => {
                trace.play(sink);
                return Ok(());
            }
        };
        let length = recording::event_count(file).filter(|&it| it >= MIN_EVENTS_FOR_PROGRESS);
        let bar = progress_bar(length, "events");
        let (mut count, mut damage) = (0, None);
        let outcome = recording::recover_with_requests(file, |event| {
            sink(event);
            if let Some(Fact::Note { text }) = event.as_fact()
                && event.process == ProcessId::NODE
                && Gap::of(text) == Some(Gap::Damage)
            {
                damage = Some(text.clone());
            }
            count += 1;
            if count % EVENTS_PER_PROGRESS_UPDATE == 0 {
                bar.set_position(count);
            }
        });
        bar.finish_and_clear();
        if let Some(text) = damage
            && !self.has_warned.replace(true)
        {
            // A forged note could hold terminal escapes.
            log::warn!("{}: {}", self.path.display(), text.replace(char::is_control, " "));
        }
        outcome
    }

    pub fn ledger(&self) -> Result<Ledger> {
        let mut ledger = Ledger::default();
        self.play(&mut |event| ledger.apply(event))?;
        Ok(ledger)
    }
}
