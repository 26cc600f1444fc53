//! What their `monitor` and `track` share: one device's sums, at each tick.

use std::fs::File;
use std::io::{BufWriter, Write as _};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};

use crate::analysis::{DeviceName, DeviceTotals};
use crate::cli::book::{Book, WatchOptions};
use crate::cli::options::{self, ProbeOptions};
use crate::cli::session::{Referee, Session};
use crate::cli::track::{self, UntilExit};
use crate::cli::whom::WhomOptions;
use crate::cli::{info, output};
use crate::export::legacy::Telemetry;
use crate::host::Gpus;
use crate::ledger::Ledger;
use crate::model::words::{count, duration, size};
use crate::model::{Alert, AlertKind, Event, Fact, Level, ProcessId};

pub struct Watch<'a> {
    pub pids: &'a [u32],
    pub device: Option<&'a str>,
    pub duration: Option<Duration>,
    pub interval: Duration,
    pub output: Option<&'a Path>,
    pub options: WatchOptions,
    pub is_sampled: bool,
}

struct Ticker {
    until: UntilExit,
    telemetry: Telemetry,
    device: Option<DeviceName>,
    were_named: bool,
    interval: Duration,
    last: Option<Instant>,
    /// These commands hold the sum against it, and not each process.
    threshold: Option<u64>,
    is_over_threshold: bool,
}

/// With no GPU, the first one that the older tool's defaults name is the host.
pub fn device_or_host(device: Option<&str>) -> Option<&str> {
    let is_first = device.is_none_or(|it| ["0", "/gpu:0", "gpu:0"].contains(&&*it.to_lowercase()));
    if is_first && Gpus::discover().list.is_empty() { Some("cpu") } else { device }
}

impl Watch<'_> {
    /// `write` makes the file from what was seen.
    pub fn run(
        mut self,
        write: impl FnOnce(&Telemetry, &mut BufWriter<&mut File>) -> Result<()>,
    ) -> Result<()> {
        let whom = WhomOptions { pid: self.pids.into(), ..options::defaults() }.find()?;
        let device = device_or_host(self.device)
            .map(|wanted| info::select(&mut info::gather(true), wanted))
            .transpose()?;
        if let Some(path) = self.output {
            let folder = output::folder_of(path);
            let try_it =
                || output::create_folder(folder).and_then(|()| tempfile::tempfile_in(folder));
            try_it().with_context(|| {
                format!("cannot write {}; give --output a path where you can", path.display())
            })?;
            anyhow::ensure!(
                !path.is_dir(),
                "{} is a folder. Give --output the name of a file",
                path.display()
            );
        }
        // Only probes tell what a failed request asked for.
        let wants_probes =
            self.options.flight.oom_flight_recorder && crate::capture::check_probes().is_ok();
        let probes = ProbeOptions {
            level: Some(if wants_probes { Level::Driver } else { Level::Counters }),
            ..options::defaults()
        };
        let threshold = self.options.alerts.thresholds.threshold.take();
        let session = Session::attach(track::plan(&whom, &probes, &self.options, self.interval)?)?;
        let mut ticker = Ticker {
            until: UntilExit::new(&whom, Some(format!("Tracking {}. Ctrl-C stops.", whom.words))),
            telemetry: Telemetry::new(
                self.pids.first().copied().unwrap_or(std::process::id()),
                self.interval,
                self.is_sampled,
            ),
            device,
            were_named: !self.pids.is_empty(),
            interval: self.interval,
            last: None,
            threshold,
            is_over_threshold: false,
        };
        let ended = session.follow(&mut ticker, self.duration)?;
        ticker.tick(&ended.ledger);
        let telemetry = &mut ticker.telemetry;
        telemetry.stop();
        if let Some(path) = self.output {
            output::write_with(path, |file| {
                let mut out = BufWriter::new(file);
                write(telemetry, &mut out)?;
                Ok(out.flush()?)
            })?;
        }
        let counted = |kinds: &[&str]| {
            count(telemetry.events.iter().filter(|it| kinds.contains(&it.event_type)).count() as u64)
        };
        let cleanups = if self.options.alerts.watchdog {
            format!("Automatic cleanups: {}\n", counted(&["cleanup"]))
        } else {
            String::new()
        };
        output::print(format_args!(
            "Peak memory: {}\nAverage memory: {}\nDuration: {}\nSamples collected: {}\nAlerts: {}\n{cleanups}{}",
            size(telemetry.peak()),
            size(telemetry.average() as u64),
            duration(telemetry.duration()),
            count(telemetry.moments.len() as u64),
            counted(&["warning", "critical", "error"]),
            self.output
                .map(|path| format!("Results saved to {}\n", path.display()))
                .unwrap_or_default()
        ))?;
        ended.finish()
    }
}

impl Ticker {
    /// With no device given, it is the first GPU until the job takes one, and then that for good.
    fn outline<'a>(&mut self, ledger: &'a Ledger) -> DeviceTotals<'a> {
        let outline = DeviceTotals::new(ledger, self.device, self.were_named);
        if self.device.is_none() && outline.device == DeviceName::Cpu {
            return DeviceTotals::new(ledger, Some(DeviceName::Gpu(0)), self.were_named);
        }
        self.device = self.device.or((outline.current().allocated > 0).then_some(outline.device));
        outline
    }

    fn tick(&mut self, ledger: &Ledger) {
        let outline = self.outline(ledger);
        self.telemetry.tick(&outline);
    }

    fn check_threshold(&mut self, book: &mut Book) {
        let outline = self.outline(&book.ledger);
        let (bytes, limit) = (outline.current().allocated, self.threshold);
        let is_over = limit.is_some_and(|limit| bytes > limit);
        if !std::mem::replace(&mut self.is_over_threshold, is_over) && is_over {
            let gpu = if let DeviceName::Gpu(gpu) = outline.device { Some(gpu) } else { None };
            log::info!(
                "Alert: {} holds {}, past {}.",
                outline.device,
                size(bytes),
                size(limit.unwrap_or(0))
            );
            let alert = Alert {
                kind: AlertKind::Threshold,
                gpu,
                pid: None,
                bytes,
                limit,
                reclaimable: None,
            };
            book.enter(vec![Event::fact(
                book.ledger.duration,
                ProcessId::NODE,
                Fact::Alert(alert),
            )]);
        }
    }
}

impl Referee for Ticker {
    fn begin(&mut self) {
        self.until.begin();
    }

    fn is_over(&mut self, book: &mut Book) -> bool {
        let has_sample = book.ledger.node.resident.current().is_some();
        if has_sample && self.last.is_none_or(|last| last.elapsed() >= self.interval * 19 / 20) {
            self.last = Some(Instant::now());
            self.check_threshold(book);
            self.tick(&book.ledger);
        }
        self.until.is_over(book)
    }
}
