//! `memprof serve`: the engine behind the Python package. It traces the process that started it,
//! and answers one line of JSON with another.

use std::collections::BTreeMap;
use std::io::BufRead as _;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::book::{Book, WatchOptions};
use super::options::{self, ProbeOptions};
use super::session::{Referee, Session};
use super::signals::Received;
use super::whom::WhomOptions;
use super::{output, track};
use crate::analysis::{DeviceName, DeviceTotals, HighWaterMarks, SampleRow};
use crate::capture;
use crate::export::legacy::Telemetry;
use crate::ledger::Ledger;
use crate::model::{Device, Event, EventKind, Level, Library, ProcessId};

#[derive(Args)]
pub struct Arguments {
    #[arg(long)]
    pid: u32,
    /// Without the privilege for it, `counters`
    #[arg(long, value_parser = options::level())]
    level: Level,
    #[arg(long, value_parser = options::interval)]
    interval: Duration,
    #[command(flatten)]
    watch: WatchOptions,
}

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Question {
    /// The figures now, and the highest since the last such question.
    Read,
    /// The telemetry events since the last such question.
    Tick { gpu: Option<u8>, is_last: bool },
    /// The job has caught an out-of-memory error: where is its bundle?
    Failure { gpu: Option<u8> },
}

struct Server {
    process: ProcessId,
    questions: mpsc::UnboundedReceiver<Question>,
    asked: Option<Question>,
    is_over: bool,
    highs: HighWaterMarks,
    telemetry: Telemetry,
    failures_claimed: u64,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    // The job first allows this process to read it.
    std::io::stdin().read_line(&mut String::new())?;
    let whom = WhomOptions::of(arguments.pid).find()?;
    let is_possible = arguments.level == Level::Counters || capture::check_probes().is_ok();
    let level = Some(if is_possible { arguments.level } else { Level::Counters });
    let probes = ProbeOptions { level, ..options::defaults() };
    log::set_max_level(log::LevelFilter::Error);
    let session =
        Session::attach(track::plan(&whom, &probes, &arguments.watch, arguments.interval)?)?;

    let (sender, questions) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        let lines = std::io::stdin().lock().lines().map_while(Result::ok);
        lines
            .map_while(|line| serde_json::from_str(&line).ok())
            .try_for_each(|question| sender.send(question))
    });
    let (process, telemetry) =
        (whom.target.roots()[0], Telemetry::new(arguments.pid, arguments.interval, false));
    let mut server = Server {
        process,
        questions,
        asked: None,
        is_over: false,
        highs: HighWaterMarks::default(),
        failures_claimed: 0,
        telemetry,
    };
    session.follow(&mut server, None)?.finish()
}

impl Referee for Server {
    fn is_over(&mut self, book: &mut Book) -> bool {
        self.is_over || book.ledger.process(self.process).is_some_and(|it| it.exited.is_some())
    }

    /// A signal to the job's whole group must not take its results away.
    fn is_over_after_signal(&mut self, _: &Received) -> bool {
        false
    }

    async fn question(&mut self) -> ProcessId {
        self.asked = self.questions.recv().await;
        self.process
    }

    fn enter(&mut self, book: &mut Book, events: Vec<Event>) {
        book.fold_with(events, |event, ledger| self.highs.observe(event, ledger));
    }

    fn answer(&mut self, book: &mut Book) {
        let answer = match self.asked.take() {
            Some(Question::Read) => self.read(&book.ledger),
            Some(Question::Tick { gpu, is_last }) => self.tick(book, gpu, is_last),
            Some(Question::Failure { gpu }) => self.failure(book, gpu),
            None => return self.is_over = true,
        };
        self.is_over = output::print(format_args!("{answer}\n")).is_err();
    }
}

impl Server {
    /// Of the GPU that the process calls `ordinal`.
    fn node_name(&self, ledger: &Ledger, ordinal: u8) -> DeviceName {
        let process = ledger.process(self.process);
        let known = process.and_then(|it| it.gpus(ledger.gpus()).get(&ordinal).copied());
        DeviceName::Gpu(known.unwrap_or(ordinal.into()))
    }

    fn tick(&mut self, book: &mut Book, gpu: Option<u8>, is_last: bool) -> Value {
        book.check_now();
        let device = gpu.map_or(DeviceName::Cpu, |gpu| self.node_name(&book.ledger, gpu));
        self.telemetry.tick(&DeviceTotals::new(&book.ledger, Some(device), true));
        self.telemetry.moments.drain(..self.telemetry.moments.len() - 1);
        if is_last {
            self.telemetry.stop();
        }
        json!(std::mem::take(&mut self.telemetry.events))
    }

    fn failure(&mut self, book: &mut Book, gpu: Option<u8>) -> Value {
        let seen = |book: &Book| book.ledger.process(self.process).map_or(0, |it| it.failures());
        // One on the host, or in a framework whose allocator is not read.
        if seen(book) == self.failures_claimed {
            let device = gpu.map_or(Device::Cpu, Device::Gpu);
            let failure = EventKind::OutOfMemory { device, size: 0, totals: None };
            book.enter(vec![Event::new(book.ledger.duration, self.process, failure)]);
        }
        self.failures_claimed = seen(book);
        json!(book.finish_bundles())
    }

    fn read(&mut self, ledger: &Ledger) -> Value {
        let Some(process) = ledger.process(self.process) else {
            return json!({ "devices": {}, "has_gpus": false, "sees_host_tensors": false });
        };
        let is_probed = ledger.level() == Level::Tensor && ledger.lost_events() == 0;
        let has_torch = process.libraries.iter().any(|it| it.library == Library::Torch);
        let describe = |row: SampleRow| {
            let pool = match row.device {
                DeviceName::Gpu(_) => row.ordinal.map(Device::Gpu),
                _ => Some(Device::Cpu),
            };
            let pool = pool
                .and_then(|device| process.accounts().get(&device))
                .map(|account| &account.pool);
            let figures = json!({
                "allocated": row.allocated,
                "peak_allocated": row.highest_allocated,
                "reserved": row.reserved,
                "used": row.used,
                "peak_used": row.highest_used,
                "allocations": pool.map(|pool| pool.allocated.allocations),
                "frees": pool.map(|pool| pool.allocated.frees),
                "is_exact": is_probed && pool.is_none_or(|pool| pool.states_totals || !pool.is_polled),
            });
            (
                if row.device == DeviceName::Cpu {
                    "cpu".into()
                } else {
                    format!("cuda:{}", row.ordinal.unwrap_or(0))
                },
                figures,
            )
        };
        let devices: BTreeMap<String, _> =
            self.highs.take(ledger, process, 0).into_iter().map(describe).collect();
        let node_names: BTreeMap<_, _> = (0..ledger.gpus().len() as u8)
            .map(|it| (format!("cuda:{it}"), self.node_name(ledger, it)))
            .collect();
        json!({
            "devices": devices,
            "has_gpus": !node_names.is_empty(),
            "node_names": node_names,
            "sees_host_tensors": is_probed && has_torch,
        })
    }
}
