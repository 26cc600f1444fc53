//! A recording with no end: a row of files, each of which opens alone, of which the oldest are deleted.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use clap::Args;

use crate::cli::{bundle, options, output};
use crate::ledger::Ledger;
use crate::model::{Event, Fact, Nanos, ProcessId};
use crate::recording::{self, Checkpoint, Recorder, Writer};

pub const PREFIXES: [&str; 2] = ["agent-", "investigation-"];
/// A file takes about this share of either cap.
const PARTS: u32 = 8;
const LONGEST_PART: Duration = Duration::from_secs(3600);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Args, Clone)]
#[command(next_help_heading = "Rolling recording")]
pub struct RollingOptions {
    /// The oldest recordings are deleted past this size in all
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = options::size)]
    max_size: u64,
    /// And past this age
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = options::duration)]
    max_age: Duration,
}

pub struct Rolling {
    folder: PathBuf,
    options: RollingOptions,
    prelude: Checkpoint,
    part: Option<Part>,
    checked: Option<Instant>,
    count: u64,
}

struct Part {
    recorder: Recorder,
    path: PathBuf,
    began: Instant,
    /// That of its prelude, which a new file would have as well.
    first_size: u64,
}

impl Rolling {
    pub fn new(folder: &Path, options: &RollingOptions) -> Self {
        Self {
            folder: folder.into(),
            options: options.clone(),
            prelude: Checkpoint::default(),
            part: None,
            checked: None,
            count: 0,
        }
    }

    pub fn record(&mut self, events: Vec<Event>, ledger: &Ledger) {
        events.iter().for_each(|event| self.prelude.absorb(event));
        if let Some(part) = &mut self.part {
            part.recorder.record(events);
        }
        if self.checked.is_some_and(|checked| checked.elapsed() < CHECK_INTERVAL) {
            return;
        }
        let had_part = self.part.is_some() || self.checked.is_none();
        self.checked = Some(Instant::now());
        self.prelude.keep_only(|id| ledger.process(id).is_some());
        if self.part.as_ref().is_none_or(|part| self.is_full(part)) {
            self.close(ledger.duration);
            self.prune();
            match self.begin(ledger.duration) {
                Ok(part) => self.part = Some(part),
                Err(error) if had_part => log::warn!(
                    "cannot record in {}: {error}. All else goes on, and so will this once it can",
                    self.folder.display()
                ),
                Err(_) => {}
            }
        }
    }

    pub fn close(&mut self, time: Nanos) {
        if let Some(Part { mut recorder, path, .. }) = self.part.take() {
            recorder.record(vec![Event::fact(time, ProcessId::NODE, Fact::Closed)]);
            if let Err(error) = recorder.close() {
                log::warn!("{} is incomplete: {error}", path.display());
            }
        }
    }

    pub fn trouble(&self) -> Option<&'static str> {
        self.part
            .as_ref()
            .is_none_or(|part| part.recorder.is_failing())
            .then_some("the recording cannot be written")
    }

    fn is_full(&self, part: &Part) -> bool {
        let most = part.first_size.saturating_add(self.options.max_size / u64::from(PARTS));
        let age = (self.options.max_age / PARTS).min(LONGEST_PART);
        part.began.elapsed() >= age
            || fs::metadata(&part.path).map_or(true, |file| file.len() >= most)
    }

    fn begin(&mut self, time: Nanos) -> Result<Part> {
        self.count += 1;
        let name = format!(
            "{}{}-{}-{}.{}",
            PREFIXES[0],
            bundle::compact_time(SystemTime::now()),
            std::process::id(),
            self.count,
            recording::EXTENSION
        );
        let path = self.folder.join(name);
        let writer = Writer::create(&path)?;
        output::give_to_sudo_user(writer.file());
        let recorder = Recorder::start(writer, &self.prelude.events(time))
            .inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok(Part { recorder, first_size: fs::metadata(&path)?.len(), path, began: Instant::now() })
    }

    /// Leaves room for the next file. Only recordings under the agent's own names are deleted.
    fn prune(&self) {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let ours = entries.filter(|entry| {
            PREFIXES.iter().any(|it| entry.file_name().to_string_lossy().starts_with(it))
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
            .max(self.options.max_size / u64::from(PARTS));
        for (file, path) in files {
            bytes = bytes.saturating_add(file.len());
            let age = file.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
            if (bytes > self.options.max_size || age > self.options.max_age)
                && fs::remove_file(&path).is_ok()
            {
                let is_investigation = path
                    .file_name()
                    .is_some_and(|name| name.to_string_lossy().starts_with(PREFIXES[1]));
                is_investigation.then(|| fs::remove_file(path.with_extension("txt")));
            }
        }
    }
}
