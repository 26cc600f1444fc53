//! A Perfetto trace: counters for each process and device, ranges as slices, OOMs as instants.
//! The messages below are the few fields of Perfetto's schema that this needs.

use std::io::Write;

use anyhow::Result;
use prost::Message;
use rustc_hash::FxHashMap;

use super::options::Options;
use super::source::Source;
use crate::analysis::{AlertSummary, Replay, SampleRow};
use crate::model::{EventKind, Extension, Fact, Mark, Nanos, ProcessId, title};

const DEFAULT_INTERVAL_NS: Nanos = 1_000_000;
// Values of `TrackEvent.Type` in Perfetto's track_event.proto.
const SLICE_BEGIN: i32 = 1;
const SLICE_END: i32 = 2;
const INSTANT: i32 = 3;
const COUNTER: i32 = 4;
/// `CounterDescriptor.Unit.UNIT_SIZE_BYTES`.
const UNIT_BYTES: i32 = 3;

#[derive(Message)]
struct Trace {
    #[prost(message, repeated, tag = "1")]
    packet: Vec<Packet>,
}

#[derive(Message)]
struct Packet {
    #[prost(uint64, optional, tag = "8")]
    timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    sequence: u32,
    #[prost(message, optional, tag = "11")]
    event: Option<TrackEvent>,
    #[prost(message, optional, tag = "60")]
    track: Option<Track>,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(int32, tag = "9")]
    kind: i32,
    #[prost(uint64, tag = "11")]
    track: u64,
    #[prost(string, optional, tag = "23")]
    name: Option<String>,
    #[prost(int64, optional, tag = "30")]
    value: Option<i64>,
}

#[derive(Message)]
struct Track {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(string, optional, tag = "2")]
    name: Option<String>,
    #[prost(message, optional, tag = "3")]
    process: Option<ProcessTrack>,
    #[prost(uint64, optional, tag = "5")]
    parent: Option<u64>,
    #[prost(message, optional, tag = "8")]
    counter: Option<CounterTrack>,
}

#[derive(Message)]
struct ProcessTrack {
    #[prost(int32, tag = "1")]
    pid: i32,
    #[prost(string, tag = "6")]
    name: String,
}

#[derive(Message)]
struct CounterTrack {
    #[prost(int32, tag = "3")]
    unit: i32,
}

struct Writer<W> {
    out: W,
    /// Each track's id and, for a counter, its last value, by process and name.
    tracks: FxHashMap<(ProcessId, String), (u64, Option<u64>)>,
}

pub fn write(source: &Source, options: &Options, out: impl Write) -> Result<()> {
    let (ledger, mut writer) = (source.ledger, Writer { out, tracks: FxHashMap::default() });
    for process in ledger.processes().iter().filter(|process| options.includes(process.id)) {
        let descriptor =
            ProcessTrack { pid: process.id.pid() as i32, name: title(&process.command) };
        writer.declare(Track {
            id: process.id.0,
            process: Some(descriptor),
            ..Track::default()
        })?;
    }
    let mut replay =
        Replay::new(options.interval.map_or(DEFAULT_INTERVAL_NS, |it| it.as_nanos() as u64));
    source.try_play(|event| {
        replay
            .apply(event)
            .into_iter()
            .filter(|row| options.includes(row.process))
            .try_for_each(|row| writer.write_counters(row))?;
        let thread = |what| format!("{what} of thread {}", event.thread);
        let (track, kind, name) = match &event.kind {
            EventKind::Mark(Mark::RangeEntered(name)) => {
                (thread("ranges"), SLICE_BEGIN, Some(ledger.stacks.range_name(*name).into()))
            }
            EventKind::Mark(Mark::RangeLeft) => (thread("ranges"), SLICE_END, None),
            EventKind::Mark(Mark::BackwardBegan) => {
                (thread("passes"), SLICE_BEGIN, Some("backward".into()))
            }
            EventKind::Mark(Mark::BackwardEnded) => (thread("passes"), SLICE_END, None),
            kind if kind.is_out_of_memory() => {
                ("failures".into(), INSTANT, Some("out of memory".into()))
            }
            _ => match event.as_fact() {
                Some(Fact::Alert(alert)) => (
                    "alerts".into(),
                    INSTANT,
                    Some(AlertSummary::of(ledger, event.time, alert).message),
                ),
                Some(fact) if Extension::of(fact) == Some(Extension::EmptyCache) => {
                    ("allocator".into(), INSTANT, Some("empty_cache".into()))
                }
                _ => return Ok(()),
            },
        };
        if options.includes(event.process) {
            let track = writer.track(event.process, track, false)?.0;
            writer.write_event(event.time, TrackEvent { kind, track, name, value: None })?;
        }
        Ok(())
    })?;
    replay
        .flush()
        .into_iter()
        .filter(|row| options.includes(row.process))
        .try_for_each(|row| writer.write_counters(row))
}

impl<W: Write> Writer<W> {
    /// The interval's peak comes 1 ns before its last value, so that a spike stays visible.
    fn write_counters(&mut self, row: SampleRow) -> Result<()> {
        let values = [
            ("allocated", row.highest_allocated, 0),
            ("allocated", row.allocated, 1),
            ("reserved", row.reserved, 0),
            ("used", row.used, 0),
        ];
        for (name, value, delay) in values.into_iter().filter(|it| it.1.is_some()) {
            let (track, last) = self.track(row.process, format!("{} {name}", row.device), true)?;
            let track = *track;
            if std::mem::replace(last, value) != value {
                self.write_event(
                    row.time.saturating_add(delay),
                    TrackEvent {
                        kind: COUNTER,
                        track,
                        name: None,
                        value: value.map(|it| it as i64),
                    },
                )?;
            }
        }
        Ok(())
    }

    fn track(
        &mut self,
        process: ProcessId,
        name: String,
        is_counter: bool,
    ) -> Result<&mut (u64, Option<u64>)> {
        // Ids count down from the top, to stay clear of the processes' own.
        let (key, id) = ((process, name), u64::MAX - 1 - self.tracks.len() as u64);
        if !self.tracks.contains_key(&key) {
            let (parent, counter) = (
                Some(process.0).filter(|&it| it != 0),
                is_counter.then_some(CounterTrack { unit: UNIT_BYTES }),
            );
            self.declare(Track { id, name: Some(key.1.clone()), process: None, parent, counter })?;
        }
        Ok(self.tracks.entry(key).or_insert((id, None)))
    }

    fn declare(&mut self, track: Track) -> Result<()> {
        self.write_packet(Packet { timestamp: None, sequence: 1, event: None, track: Some(track) })
    }

    fn write_event(&mut self, time: Nanos, event: TrackEvent) -> Result<()> {
        self.write_packet(Packet {
            timestamp: Some(time),
            sequence: 1,
            event: Some(event),
            track: None,
        })
    }

    /// Protobuf merges concatenated messages, so each packet is written as a trace of its own.
    fn write_packet(&mut self, packet: Packet) -> Result<()> {
        Ok(self.out.write_all(&Trace { packet: vec![packet] }.encode_to_vec())?)
    }
}
