//! The flight recorder: buffers recent events, and writes a bundle when a process has an OOM.
//!
//! It does not wait to see whether the job recovers, as the events would have left the buffer.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use serde_json::{Value, json};

use super::bundle::{self, Bundle, BundleKind};
use super::config::FlightRecorderConfig;
use crate::analysis::whatif::play_events;
use crate::analysis::{self, Detail, Finding, Kind, OomCounter, Plots, Summary};
use crate::export::legacy;
use crate::files::output;
use crate::ledger::{Ledger, Process};
use crate::model::{Event, Fact, Keys, Library, ProcessId, Request, title};
use crate::view;

const BUNDLE_PREFIX: &str = "oom_dump_";
/// The readings that an OOM triggers take this long to arrive.
const WRITE_DELAY: Duration = Duration::from_millis(300);
/// A bundle waits this long for the heap walk that its OOM triggers.
const WALK_TIMEOUT: Duration = Duration::from_secs(2);
/// A job that goes on must not push its OOM out of the buffer before the bundle is written.
const EXTRA_EVENTS_WHILE_PENDING: usize = 1 << 20;
/// The rate limit allows this many bundles at once, and then one in each interval.
const MAX_BURST: u32 = 5;
const RATE_LIMIT_INTERVAL: Duration = Duration::from_secs(10);

pub struct FlightRecorder {
    config: FlightRecorderConfig,
    /// Whether a heap walk follows an OOM.
    awaits_walks: bool,
    /// While this is set, the pending bundles wait for [`Self::flush`].
    pub is_held: bool,
    /// The state before the first of `recent`.
    earlier: Ledger,
    recent: VecDeque<Event>,
    /// How many of `recent` carry requests, which do not count towards the limit.
    requests: usize,
    /// How many processes the ledger had forgotten at the last tick.
    forgotten: usize,
    ooms: OomCounter,
    /// For each bundle that is yet to be written: when the OOM came, and the live blocks then.
    pending: BTreeMap<ProcessId, (Instant, Value)>,
    rate_limit: RateLimit,
    written: u32,
    writer: Option<JoinHandle<Option<PathBuf>>>,
    newest: Option<PathBuf>,
}

/// A token bucket, stored as the time at which it is full again.
struct RateLimit(Instant);

impl RateLimit {
    fn try_acquire(&mut self, now: Instant) -> bool {
        let has_token = self.0 <= now + RATE_LIMIT_INTERVAL * (MAX_BURST - 1);
        if has_token {
            self.0 = self.0.max(now) + RATE_LIMIT_INTERVAL;
        }
        has_token
    }
}

impl FlightRecorder {
    pub fn new(config: FlightRecorderConfig, awaits_walks: bool) -> Result<Self> {
        // An unwritable directory must fail now, not at the OOM.
        Bundle::begin(&config.directory)?;
        Ok(Self {
            config,
            awaits_walks,
            is_held: false,
            earlier: Ledger::default(),
            recent: VecDeque::new(),
            requests: 0,
            forgotten: 0,
            ooms: OomCounter::default(),
            pending: BTreeMap::new(),
            rate_limit: RateLimit(Instant::now()),
            written: 0,
            writer: None,
            newest: None,
        })
    }

    /// For a trace that has begun. Its earlier OOMs get no bundle.
    pub fn from_now(config: FlightRecorderConfig, ledger: &Ledger) -> Result<Self> {
        let mut recorder = Self::new(config, true)?;
        recorder.earlier = Ledger::from_iter(&ledger.checkpoint(ledger.duration));
        ledger.processes().iter().for_each(|process| _ = recorder.ooms.take_new(process));
        Ok(recorder)
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The newest bundle if it is written, unless an earlier call returned it. This never waits.
    pub fn take_written(&mut self) -> Option<PathBuf> {
        self.writer.take_if(|it| it.is_finished())?.join().ok()?
    }

    /// `ledger` has just applied `event`.
    pub fn on_event(&mut self, event: &Event, ledger: &Ledger) {
        self.recent.push_back(event.clone().redacted());
        self.requests += request_count(event);
        let extra = if self.pending.is_empty() { 0 } else { EXTRA_EVENTS_WHILE_PENDING };
        while self.recent.len() - self.requests > self.config.max_events + extra
            && let Some(old) = self.recent.pop_front()
        {
            self.requests -= request_count(&old);
            self.earlier.apply(&old);
        }
        if let Some(process) = ledger.process(event.process)
            && self.ooms.take_new(process) > 0
            && !self.pending.contains_key(&process.id)
            && self.rate_limit.try_acquire(Instant::now())
        {
            let blocks = json!(analysis::live_blocks(ledger, process));
            self.pending.insert(process.id, (Instant::now(), blocks));
        }
    }

    /// Writes the bundles that are due or, if `is_last`, all that are pending.
    pub fn on_tick(&mut self, ledger: &Ledger, is_last: bool) {
        if std::mem::replace(&mut self.forgotten, ledger.forgotten) < ledger.forgotten {
            self.recent
                .retain(|it| it.process == ProcessId::NODE || ledger.process(it.process).is_some());
            self.requests = self.recent.iter().map(request_count).sum();
        }
        self.ooms.prune(ledger);
        self.earlier.retain_processes(|it| it.exited.is_none() && ledger.process(it.id).is_some());
        let due: Vec<_> = self
            .pending
            .extract_if(.., |&id, (since, _)| {
                let awaits_walk = self.awaits_walks && ledger.process(id).is_some_and(lacks_walk);
                let delay = if awaits_walk { WALK_TIMEOUT } else { WRITE_DELAY };
                is_last || !self.is_held && since.elapsed() >= delay
            })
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

    /// Writes the pending bundles. Returns the newest, unless an earlier call did.
    pub fn flush(&mut self, ledger: &Ledger) -> Option<PathBuf> {
        self.on_tick(ledger, true);
        self.newest.take()
    }

    fn write(&mut self, ledger: &Ledger, process: &Process, blocks: Value) {
        let start = self.recent.front().map_or(0, |event| event.time);
        let closed = Event::fact(ledger.duration, ProcessId::NODE, Fact::Closed);
        let events: Vec<_> = self
            .earlier
            .checkpoint(start)
            .into_iter()
            .chain(self.recent.iter().cloned())
            .chain([closed])
            .collect();
        let mut summary = Summary::of(None, ledger, Detail::default());
        let pid = process.id.pid();
        summary.findings.retain(|finding| finding.pids.contains(&pid));
        summary.recordings.iter_mut().for_each(|it| it.caveats.retain(analysis::is_loss));
        let backend = legacy::backend(ledger);
        self.written += 1;
        let now = SystemTime::now();
        let name = format!(
            "{BUNDLE_PREFIX}{}_{pid}_{backend}_{}",
            output::compact_time(now),
            self.written
        );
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
        let mut data = Plots::of(Some(Path::new(&name)), ledger, Keys::Folded);
        data.summary.recordings.iter_mut().for_each(|it| it.caveats.retain(analysis::is_loss));
        data.details.files = vec![bundle::RECORDING.into()];
        let heaps = &data.details.report.heaps;
        let legacy_files = legacy::failure_files(ledger, process, failure);
        let findings: Vec<_> = summary.findings.iter().map(|it| heaps.finding_json(it)).collect();
        let post_mortem =
            json!({ "failure": failure.map(|it| heaps.finding_json(it)), "findings": findings });
        let happened = match failure.is_none_or(Finding::is_risk) {
            true => "ran out of memory",
            false => "recovered from a failed request",
        };
        let (config, earlier) = (self.config.clone(), self.writer.take());
        let write = move || {
            let bundle = Bundle::begin(&config.directory)?;
            bundle.add_recording(&events)?;
            data.add_histories(&play_events(&events), Keys::Folded)?;
            bundle.add("dashboard.html", view::plot::dashboard_with(&data, &data.details)?)?;
            legacy_files.iter().try_for_each(|(name, contents)| bundle.add_json(name, contents))?;
            bundle.add_json("blocks.json", &blocks)?;
            bundle.add_json("postmortem.json", &post_mortem)?;
            bundle.add(
                "postmortem.txt",
                view::findings_with(&summary, &data.details.report.heaps).to_string(),
            )?;
            let path = bundle.finish(&config.directory.join(name), BundleKind::Oom, manifest)?;
            log::info!("Process {pid} {happened}: see {}", path.display());
            prune(&config, &path).map(|()| path)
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

fn request_count(event: &Event) -> usize {
    Request::is_encoded_in(&event.kind).into()
}

/// Whether a running PyTorch job's last OOM has had no whole walk yet.
fn lacks_walk(process: &Process) -> bool {
    let (heap, oom) = (&process.heap, process.incidents.kept.last().map(|it| it.request.time));
    let is_partial = heap.failure.is_none() && heap.walks.last().is_some_and(|walk| walk.is_cut);
    process.framework == Some(Library::Torch)
        && process.exited.is_none()
        && (heap.last_attempt < oom || is_partial)
}

/// Deletes the oldest bundles past the limits, and nothing that memprof did not make.
fn prune(config: &FlightRecorderConfig, newest: &Path) -> Result<()> {
    let mut bundles: Vec<_> = fs::read_dir(&config.directory)?
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(BUNDLE_PREFIX))
        .map(|entry| entry.path())
        .filter_map(|it| Some((it == newest, bundle::created_at(&it, BundleKind::Oom)?, it)))
        .collect();
    bundles.sort();
    let mut bytes = 0;
    for (count, (is_newest, _, directory)) in (1..).zip(bundles.into_iter().rev()) {
        bytes += fs::read_dir(&directory)?
            .flatten()
            .filter_map(|file| Some(file.metadata().ok()?.len()))
            .sum::<u64>();
        if !is_newest && (count > config.max_bundles || bytes > config.max_total_bytes) {
            fs::remove_dir_all(directory)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
