//! Every event as a row. `docs/formats.md` lists the columns.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use rustc_hash::FxHashMap;

use super::{Options, Source};
use crate::analysis::DeviceName;
use crate::model::{Device, DriverChange, Event, EventKind, Fact, Mark, Polled, ProcessId, Sample};

const ROWS_A_GROUP: usize = 1 << 17;
const NUMBERS: [&str; 14] = [
    "timestamp_ns",
    "time_ns",
    "pid",
    "rank",
    "thread",
    "after_end",
    "address",
    "size",
    "allocated_bytes",
    "reserved_bytes",
    "used_bytes",
    "status",
    "latency_ns",
    "line",
];
const TEXTS: [&str; 7] = ["hostname", "job", "event", "device", "name", "file", "function"];

/// The device and size of each block, by its process, layer and address.
type Live = FxHashMap<(ProcessId, u8, u64), (Option<Device>, Option<u64>)>;

/// The columns that depend on the kind of event.
#[derive(Default)]
struct Row<'a> {
    event: &'static str,
    device: Option<Device>,
    gpu: Option<u16>,
    name: Option<&'a str>,
    address: Option<u64>,
    size: Option<u64>,
    allocated: Option<u64>,
    reserved: Option<u64>,
    used: Option<u64>,
    call: Option<(u32, u64)>,
}

/// The values that are not null, and for each row whether it has one.
#[derive(Default)]
struct Column<T>(Vec<T>, Vec<i16>);

impl<T> Column<T> {
    fn push(&mut self, value: Option<T>) {
        self.1.push(value.is_some().into());
        self.0.extend(value);
    }
}

#[derive(Default)]
struct Group {
    numbers: [Column<i64>; NUMBERS.len()],
    texts: [Column<ByteArray>; TEXTS.len()],
    known_texts: FxHashMap<String, ByteArray>,
}

pub fn write(source: &Source, options: &Options, out: impl Write + Send) -> Result<()> {
    let numbers = NUMBERS.map(|name| format!("optional int64 {name};")).concat();
    let texts = TEXTS.map(|name| format!("optional binary {name} (STRING);")).concat();
    let schema = parquet::schema::parser::parse_message_type(&format!(
        "message event {{ {numbers} {texts} }}"
    ))?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties))?;

    let (ledger, names) = (source.ledger, source.device_names());
    let session = ledger.session.as_ref();
    let (mut group, mut live) = (Group::default(), FxHashMap::default());
    source.try_play(|event| {
        let Some(mut row) = describe(source, event).filter(|_| options.admits(event.process))
        else {
            return Ok(());
        };
        complete(&mut row, event.process, &mut live);
        let identity = ledger.process(event.process).map(|process| &process.identity);
        let site = ledger
            .stacks
            .stack(event.stack)
            .site
            .frame
            .and_then(|frame| ledger.stacks.frame(frame));
        let device = row.gpu.map(DeviceName::Gpu).or_else(|| match row.device? {
            Device::Cpu => Some(DeviceName::Cpu),
            device => {
                Some(names.get(&(event.process, device)).copied().unwrap_or(DeviceName::UnknownGpu))
            }
        });
        let numbers = [
            session.map(|it| it.started.wrapping_add(event.time)),
            Some(event.time),
            Some(event.process.pid().into()).filter(|&pid| pid != 0),
            identity.and_then(|it| it.rank).map(u64::from),
            Some(event.thread.into()).filter(|&thread| thread != 0),
            Some(source.is_after_end(event).into()),
            row.address,
            row.size,
            row.allocated,
            row.reserved,
            row.used,
            row.call.map(|it| it.0.into()),
            row.call.map(|it| it.1),
            site.and_then(|it| it.line).map(u64::from),
        ];
        let device = device.map(|device| device.to_string());
        let texts = [
            session.and_then(|it| it.hostname.as_deref()),
            identity.and_then(|it| it.job.as_deref()),
            Some(row.event),
            device.as_deref(),
            row.name,
            site.and_then(|it| it.file.as_deref().or(it.library.as_deref())),
            site.and_then(|it| it.function.as_deref()),
        ];
        group.push(numbers, texts);
        if group.numbers[0].1.len() == ROWS_A_GROUP {
            std::mem::take(&mut group).write(&mut writer)
        } else {
            Ok(())
        }
    })?;
    group.write(&mut writer)?;
    Ok(writer.close().map(drop)?)
}

/// Gives a free the size and the device of what it frees.
fn complete(row: &mut Row, process: ProcessId, live: &mut Live) {
    let pairs = [("alloc", "free"), ("driver_alloc", "driver_free"), ("create", "release")];
    for (layer, (takes, frees)) in (0..).zip(pairs) {
        let Some(key) = row.address.map(|address| (process, layer, address)) else { return };
        if row.event == takes {
            live.insert(key, (row.device, row.size));
        } else if row.event == frees
            && let Some(known) = live.remove(&key)
        {
            (row.device, row.size) = known;
        }
    }
}

fn describe<'a>(source: &Source<'a>, event: &'a Event) -> Option<Row<'a>> {
    use DriverChange::*;
    let row = |event, device, address, size| Row { event, device, address, size, ..Row::default() };
    let named = |event, name| Row { event, name, ..Row::default() };
    let with = |row, totals: Option<crate::model::PoolTotals>| Row {
        allocated: totals.map(|it| it.allocated),
        reserved: totals.map(|it| it.reserved),
        ..row
    };
    Some(match event.kind {
        EventKind::Alloc { device, address, size, totals } => {
            with(row("alloc", Some(device), Some(address), Some(size)), totals)
        }
        EventKind::Free { device, address, size, totals } => {
            with(row("free", Some(device), Some(address), Some(size).filter(|&it| it > 0)), totals)
        }
        EventKind::OutOfMemory { device, size, totals } => {
            with(row("out_of_memory", Some(device), None, Some(size)), totals)
        }
        EventKind::Driver(change) => match change {
            Allocated { device, kind, address, size, .. } => {
                let device =
                    if kind == crate::model::MemoryKind::Pinned { Device::Cpu } else { device };
                row("driver_alloc", Some(device), Some(address), Some(size))
            }
            Freed { address, .. } => row("driver_free", None, Some(address), None),
            Created { device, handle, size } => {
                row("create", Some(device), Some(handle), Some(size))
            }
            Retained { handle, .. } => row("retain", None, Some(handle), None),
            Released { handle } => row("release", None, Some(handle), None),
            Mapped { address, size, .. } => row("map", None, Some(address), Some(size)),
            Unmapped { address, size } => row("unmap", None, Some(address), Some(size)),
            RangeReserved { address, size } => {
                row("reserve_addresses", None, Some(address), Some(size))
            }
            RangeFreed { address } => row("free_addresses", None, Some(address), None),
            ContextOpened { device } => row("context_open", Some(device), None, None),
            ContextClosed { device, .. } => row("context_close", Some(device), None, None),
        },
        EventKind::Call { function, device, size, status, latency } => Row {
            name: source.ledger.functions.get(&function).map(String::as_str),
            call: Some((status, latency)),
            ..row("call", Some(device), None, Some(size))
        },
        EventKind::Mark(Mark::RangeEntered(name)) => {
            named("range_enter", Some(source.ledger.stacks.range_name(name)))
        }
        EventKind::Mark(Mark::RangeLeft) => named("range_exit", None),
        EventKind::Mark(Mark::BackwardBegan) => named("backward_enter", None),
        EventKind::Mark(Mark::BackwardEnded) => named("backward_exit", None),
        EventKind::Sample(Sample::Gpu { gpu, used }) => {
            Row { gpu: Some(gpu), used, ..named("sample", None) }
        }
        EventKind::Sample(Sample::Host { resident, .. }) => {
            Row { used: Some(resident), ..row("sample", Some(Device::Cpu), None, None) }
        }
        EventKind::Polled(Polled::Bytes { device, allocated, reserved }) => Row {
            allocated: Some(allocated.current),
            reserved: reserved.map(|it| it.current),
            ..row("poll", Some(device), None, Some(allocated.peak))
        },
        EventKind::Polled(Polled::Counts { .. }) => return None,
        EventKind::Fact(ref fact) => match &**fact {
            Fact::Process { command, .. } => named("process", command.first().map(String::as_str)),
            Fact::Exited => named("exit", None),
            Fact::OomKilled { .. } => row("oom_kill", Some(Device::Cpu), None, None),
            Fact::Lost { count, .. } => row("lost", None, None, Some(*count)),
            Fact::Alert(alert) => {
                Row { gpu: alert.gpu, ..row("alert", None, None, Some(alert.bytes)) }
            }
            Fact::Region(region) => Row {
                name: Some(&region.name),
                ..row("region", Some(region.device), None, Some(region.peak))
            },
            _ => return None,
        },
    })
}

impl Group {
    fn push(&mut self, numbers: [Option<u64>; NUMBERS.len()], texts: [Option<&str>; TEXTS.len()]) {
        self.numbers
            .iter_mut()
            .zip(numbers)
            .for_each(|(column, value)| column.push(value.map(|it| it as i64)));
        for (column, text) in self.texts.iter_mut().zip(texts) {
            let known = text.and_then(|text| self.known_texts.get(text).cloned());
            column.push(known.or_else(|| {
                Some(self.known_texts.entry(text?.into()).or_insert(text?.into()).clone())
            }));
        }
    }

    fn write<W: Write + Send>(self, writer: &mut SerializedFileWriter<W>) -> Result<()> {
        let mut group = writer.next_row_group()?;
        for Column(values, levels) in self.numbers {
            let mut column = group.next_column()?.context("a column is missing")?;
            column.typed::<Int64Type>().write_batch(&values, Some(&levels), None)?;
            column.close()?;
        }
        for Column(values, levels) in self.texts {
            let mut column = group.next_column()?.context("a column is missing")?;
            column.typed::<ByteArrayType>().write_batch(&values, Some(&levels), None)?;
            column.close()?;
        }
        Ok(group.close().map(drop)?)
    }
}
