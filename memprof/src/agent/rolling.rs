//! The rolling recording: a series of files that each open alone, of which the oldest are deleted.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use super::config::RetentionConfig;
use crate::files::output;
use crate::ledger::Ledger;
use crate::model::{Event, Fact, Nanos, ProcessId};
use crate::recording::{self, Recorder};

const ROLLING_PREFIX: &str = "agent-";
pub const INVESTIGATION_PREFIX: &str = "investigation-";
/// About this many files fit in either retention limit.
const FILES_PER_LIMIT: u32 = 8;
const MAX_FILE_DURATION: Duration = Duration::from_secs(3600);
const ROTATION_CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct RollingRecording {
    directory: PathBuf,
    retention: RetentionConfig,
    current: Option<OpenFile>,
    last_check: Option<Instant>,
    count: u64,
}

struct OpenFile {
    recorder: Recorder,
    path: PathBuf,
    opened: Instant,
    /// The size of its checkpoint, which a new file would start with too.
    initial_bytes: u64,
}

impl RollingRecording {
    pub fn new(directory: &Path, retention: RetentionConfig) -> Self {
        Self { directory: directory.into(), retention, current: None, last_check: None, count: 0 }
    }

    /// `ledger` has just applied `events`.
    pub fn record(&mut self, events: Vec<Event>, ledger: &Ledger) {
        if let Some(current) = &mut self.current {
            current.recorder.record(events);
        }
        if self.last_check.is_some_and(|checked| checked.elapsed() < ROTATION_CHECK_INTERVAL) {
            return;
        }
        let is_first_failure = self.current.is_some() || self.last_check.is_none();
        self.last_check = Some(Instant::now());
        if self.current.as_ref().is_none_or(|current| self.is_full(current)) {
            self.close(ledger.duration);
            self.prune();
            match self.open_next(ledger) {
                Ok(current) => self.current = Some(current),
                Err(error) if is_first_failure => log::warn!(
                    "cannot record in {}: {error}. The agent keeps running, and records again once it can",
                    self.directory.display()
                ),
                Err(_) => {}
            }
        }
    }

    pub fn close(&mut self, time: Nanos) {
        if let Some(OpenFile { mut recorder, path, .. }) = self.current.take() {
            recorder.record(vec![Event::fact(time, ProcessId::NODE, Fact::Closed)]);
            if let Err(error) = recorder.close() {
                log::warn!("{} is incomplete: {error}", path.display());
            }
        }
    }

    pub fn is_recording(&self) -> bool {
        self.current.as_ref().is_some_and(|current| !current.recorder.is_failing())
    }

    fn is_full(&self, current: &OpenFile) -> bool {
        let max_bytes = current
            .initial_bytes
            .saturating_add(self.retention.max_bytes / u64::from(FILES_PER_LIMIT));
        let age = (self.retention.max_age / FILES_PER_LIMIT).min(MAX_FILE_DURATION);
        current.opened.elapsed() >= age
            || fs::metadata(&current.path).map_or(true, |file| file.len() >= max_bytes)
    }

    fn open_next(&mut self, ledger: &Ledger) -> Result<OpenFile> {
        self.count += 1;
        let name = format!(
            "{}{}-{}-{}.{}",
            ROLLING_PREFIX,
            output::compact_time(SystemTime::now()),
            std::process::id(),
            self.count,
            recording::EXTENSION
        );
        let path = self.directory.join(name);
        let writer = output::create_recording(&path)?;
        let recorder = Recorder::start(writer, &ledger.checkpoint(ledger.duration))
            .inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok(OpenFile {
            recorder,
            initial_bytes: fs::metadata(&path)?.len(),
            path,
            opened: Instant::now(),
        })
    }

    /// Leaves room for the next file. Only recordings under the agent's own names are deleted.
    fn prune(&self) {
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        let ours = entries.filter(|entry| {
            [ROLLING_PREFIX, INVESTIGATION_PREFIX]
                .iter()
                .any(|it| entry.file_name().to_string_lossy().starts_with(it))
                && recording::is_recording(&entry.path())
        });
        let mut files: Vec<_> = ours
            .filter_map(|entry| {
                Some((entry.metadata().ok().filter(fs::Metadata::is_file)?, entry.path()))
            })
            .collect();
        files.sort_by_key(|(file, _)| std::cmp::Reverse(file.modified().ok()));
        let mut bytes = files
            .first()
            .map_or(0, |(newest, _)| newest.len())
            .max(self.retention.max_bytes / u64::from(FILES_PER_LIMIT));
        for (file, path) in files {
            bytes = bytes.saturating_add(file.len());
            let age = file.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
            if (bytes > self.retention.max_bytes || age > self.retention.max_age)
                && fs::remove_file(&path).is_ok()
            {
                let is_investigation = path
                    .file_name()
                    .is_some_and(|name| name.to_string_lossy().starts_with(INVESTIGATION_PREFIX));
                is_investigation.then(|| fs::remove_file(path.with_extension("txt")));
            }
        }
    }
}

#[cfg(test)]
mod tests;
