//! The flight recorder: keeps the recent past, and writes it out when a process runs out of memory.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::bundle::{self, Bundle};
use crate::analysis::{self, Detail, Kind, PlotData, Summary};
use crate::export::legacy;
use crate::ledger::{Ledger, Process};
use crate::model::{Event, Fact, ProcessId, title};
use crate::recording::Checkpoint;
use crate::view;

const USUAL_FOLDER: &str = "oom_dumps";
const KIND: &str = "oom";
const PREFIX: &str = "oom_dump_";
/// The readings that a failure sets off take this long to arrive.
const AFTERMATH: Duration = Duration::from_millis(300);
/// So many bundles can come at once, and after that one in each interval.
const BURST: u32 = 5;
const REFILL: Duration = Duration::from_secs(10);

#[derive(Args, Clone)]
#[command(next_help_heading = "Flight recorder")]
pub struct FlightOptions {
    /// Write a bundle each time that a process runs out of memory
    #[arg(long)]
    pub oom_flight_recorder: bool,
    #[arg(long, value_name = "DIR", default_value = USUAL_FOLDER)]
    pub oom_dump_dir: PathBuf,
    /// How many of the latest events a bundle holds
    #[arg(long, value_name = "EVENTS", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    oom_buffer_size: u32,
    /// The oldest bundles are deleted past this number
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    oom_max_dumps: u32,
    /// And past this size in all; the newest always stays
    #[arg(long, value_name = "MIB", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    oom_max_total_mb: u32,
}

pub struct FlightRecorder {
    options: FlightOptions,
    prelude: Checkpoint,
    recent: VecDeque<Event>,
    /// How many processes the ledger had forgotten. Their events are of no use here either.
    forgotten: usize,
    /// Each process's failures so far, and the live blocks of those whose bundles are yet to be written.
    failures: BTreeMap<ProcessId, u64>,
    pending: BTreeMap<ProcessId, (Instant, Value)>,
    /// When the allowance of bundles will be whole again.
    rested: Instant,
    written: u32,
    writer: Option<JoinHandle<Option<PathBuf>>>,
    newest: Option<PathBuf>,
}

impl FlightRecorder {
    pub fn new(options: &FlightOptions) -> Result<Option<Self>> {
        if !options.oom_flight_recorder {
            if options.oom_dump_dir != Path::new(USUAL_FOLDER) {
                log::warn!("--oom-dump-dir gets no bundles without --oom-flight-recorder");
            }
            return Ok(None);
        }
        // Better now than at the one failure that mattered.
        Bundle::begin(&options.oom_dump_dir)?;
        let (prelude, recent, failures, pending, written, writer) = Default::default();
        Ok(Some(Self {
            options: options.clone(),
            prelude,
            recent,
            forgotten: 0,
            failures,
            pending,
            rested: Instant::now(),
            written,
            writer,
            newest: None,
        }))
    }

    /// `ledger` has just taken `event`.
    pub fn observe(&mut self, event: &Event, ledger: &Ledger) {
        self.recent.push_back(event.clone().redacted());
        // A job that goes on must not push its failure out before the bundle is written.
        let room = self.options.oom_buffer_size as usize
            + if self.pending.is_empty() { 0 } else { 1 << 20 };
        while self.recent.len() > room {
            self.recent.pop_front().inspect(|old| self.prelude.absorb(old));
        }
        let Some(process) = ledger.process(event.process).filter(|it| it.failures() > 0) else {
            return;
        };
        let is_new =
            self.failures.insert(process.id, process.failures()) != Some(process.failures());
        if is_new && !self.pending.contains_key(&process.id) && self.may_write() {
            self.pending.insert(
                process.id,
                (Instant::now(), json!(analysis::live_blocks(ledger, process))),
            );
        }
    }

    /// Writes the bundles that are due, or at the end all of them.
    pub fn tick(&mut self, ledger: &Ledger, is_last: bool) {
        if std::mem::replace(&mut self.forgotten, ledger.forgotten) < ledger.forgotten {
            self.recent
                .retain(|it| it.process == ProcessId::NODE || ledger.process(it.process).is_some());
        }
        self.failures.retain(|&id, _| ledger.process(id).is_some());
        self.prelude.keep_only(|id| ledger.process(id).is_some());
        let due: Vec<_> = self
            .pending
            .extract_if(.., |_, (since, _)| is_last || since.elapsed() >= AFTERMATH)
            .collect();
        for (process, (_, blocks)) in
            due.into_iter().filter_map(|(id, it)| Some((ledger.process(id)?, it)))
        {
            self.write(ledger, process, blocks);
        }
        if let Some(writer) = self.writer.take_if(|_| is_last) {
            self.newest = writer.join().ok().flatten();
        }
    }

    /// Gives the newest bundle once, when it is whole.
    pub fn finish(&mut self, ledger: &Ledger) -> Option<PathBuf> {
        self.tick(ledger, true);
        self.newest.take()
    }

    fn may_write(&mut self) -> bool {
        let now = Instant::now();
        let has_allowance = self.rested <= now + REFILL * (BURST - 1);
        if has_allowance {
            self.rested = self.rested.max(now) + REFILL;
        }
        has_allowance
    }

    fn write(&mut self, ledger: &Ledger, process: &Process, blocks: Value) {
        let start = self.recent.front().map_or(0, |event| event.time);
        let closed = Event::fact(ledger.duration, ProcessId::NODE, Fact::Closed);
        let events: Vec<_> = self
            .prelude
            .events(start)
            .into_iter()
            .chain(self.recent.iter().cloned())
            .chain([closed])
            .collect();
        let mut summary = Summary::of(None, ledger, Detail::default());
        let pid = process.id.pid();
        summary.findings.retain(|finding| finding.pids.contains(&pid));
        summary.recordings.iter_mut().for_each(|recording| recording.caveats.clear());
        let backend = legacy::backend(ledger);
        self.written += 1;
        let now = SystemTime::now();
        let name =
            format!("{PREFIX}{}_{pid}_{backend}_{}", bundle::compact_time(now), self.written);
        let failure = summary
            .findings
            .iter()
            .filter(|it| it.kind == Kind::OutOfMemory)
            .max_by(|a, b| a.seconds().total_cmp(&b.seconds()));
        let manifest = json!({
            "schema_version": 1,
            "bundle_name": name,
            "created_at_utc": humantime::format_rfc3339_seconds(now).to_string(),
            "reason": failure.map(|failure| failure.cause),
            "backend": backend,
            "pid": pid,
            "command": title(&process.command),
            "event_count": legacy::FAILURE_EVENTS + 1,
        });
        let mut story = PlotData::of(Some(Path::new(&name)), ledger);
        story.summary.recordings.iter_mut().for_each(|recording| recording.caveats.clear());
        let older_files = legacy::failure_files(ledger, process, failure);
        let post_mortem = json!({ "failure": failure, "findings": summary.findings });
        let (options, earlier) = (self.options.clone(), self.writer.take());
        let write = move || {
            let bundle = Bundle::begin(&options.oom_dump_dir)?;
            bundle.add_recording(&events)?;
            bundle.add("dashboard.html", view::plot::dashboard(&story)?)?;
            older_files.iter().try_for_each(|(name, contents)| bundle.add_json(name, contents))?;
            bundle.add_json("blocks.json", &blocks)?;
            bundle.add_json("postmortem.json", &post_mortem)?;
            bundle.add("postmortem.txt", view::findings(&summary).to_string())?;
            let path = bundle.finish(&options.oom_dump_dir.join(name), KIND, manifest)?;
            log::info!("Process {pid} ran out of memory: see {}", path.display());
            prune(&options, &path).map(|()| path)
        };
        self.writer = Some(thread::spawn(move || {
            earlier.map(JoinHandle::join);
            let warn = |error: anyhow::Error| {
                log::warn!("the bundle for process {pid} could not be written: {error:#}")
            };
            write().map_err(warn).ok()
        }));
    }
}

/// Deletes only bundles that memprof made, oldest first.
fn prune(options: &FlightOptions, newest: &Path) -> Result<()> {
    let entries = fs::read_dir(&options.oom_dump_dir)?.flatten();
    let ours = entries.filter(|it| {
        it.file_name().to_string_lossy().starts_with(PREFIX) && bundle::is_ours(&it.path(), KIND)
    });
    let made =
        |folder: &Path| folder.join(bundle::MANIFEST).metadata().and_then(|it| it.modified()).ok();
    let mut bundles: Vec<_> =
        ours.map(|it| (it.path() == newest, made(&it.path()), it.path())).collect();
    bundles.sort();
    let mut bytes = 0;
    for (count, (is_newest, _, folder)) in (1..).zip(bundles.into_iter().rev()) {
        bytes += fs::read_dir(&folder)?
            .flatten()
            .filter_map(|file| Some(file.metadata().ok()?.len()))
            .sum::<u64>();
        if !is_newest
            && (count > options.oom_max_dumps || bytes > u64::from(options.oom_max_total_mb) << 20)
        {
            fs::remove_dir_all(folder)?;
        }
    }
    Ok(())
}
