//! The Parquet export: one row per event. `docs/formats.md` lists the columns.

use std::borrow::Cow;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType, DataType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use rustc_hash::FxHashMap;

use super::options::Options;
use super::source::Source;
use crate::analysis::DeviceName;
use crate::ledger::Ledger;
use crate::model::{
    Device, DriverChange, Event, EventKind, Extension, Fact, Mark, MemoryKind, Polled, PoolTotals,
    Request, RequestReader, Sample,
};

const ROWS_PER_GROUP: usize = 1 << 17;
const INT_COLUMNS: [&str; 17] = [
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
    "driver_bytes",
    "requested_size",
    "stream",
];
const STRING_COLUMNS: [&str; 7] =
    ["hostname", "job", "event", "device", "name", "file", "function"];
/// The strings follow this many integers. Newer columns go last, so that no column ever moves.
const LEADING_INT_COLUMNS: usize = 14;

/// The columns that depend on the kind of event.
#[derive(Default)]
struct EventRow<'a> {
    event: &'static str,
    device: Option<Device>,
    gpu: Option<u16>,
    name: Option<Cow<'a, str>>,
    address: Option<u64>,
    size: Option<u64>,
    allocated: Option<u64>,
    reserved: Option<u64>,
    used: Option<u64>,
    /// A call's status and latency.
    call: Option<(u32, u64)>,
}

/// An optional column, in Parquet's form: nulls are absent from `values`, and 0 in the levels.
#[derive(Default)]
struct Column<T> {
    values: Vec<T>,
    definition_levels: Vec<i16>,
}

impl<T> Column<T> {
    fn push(&mut self, value: Option<T>) {
        self.definition_levels.push(value.is_some().into());
        self.values.extend(value);
    }
}

#[derive(Default)]
struct RowGroup {
    ints: [Column<i64>; INT_COLUMNS.len()],
    strings: [Column<ByteArray>; STRING_COLUMNS.len()],
    interned: FxHashMap<String, ByteArray>,
}

pub fn write(source: &Source, options: &Options, out: impl Write + Send) -> Result<()> {
    let ints = INT_COLUMNS.map(|name| format!("optional int64 {name};"));
    let (leading, trailing) = ints.split_at(LEADING_INT_COLUMNS);
    let (leading, trailing) = (leading.concat(), trailing.concat());
    let strings = STRING_COLUMNS.map(|name| format!("optional binary {name} (STRING);")).concat();
    let schema = parquet::schema::parser::parse_message_type(&format!(
        "message event {{ {leading} {strings} {trailing} }}"
    ))?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties))?;

    let (ledger, names) = (source.ledger, source.device_names());
    let session = ledger.session.as_ref();
    let (mut group, mut so_far) = (RowGroup::default(), Ledger::default());
    let mut requests = RequestReader::default();
    source.try_play(|event| {
        let request = requests.read(event);
        let freed = so_far.process(event.process).and_then(|it| it.target_of(&event.kind));
        so_far.apply(event);
        let Some(mut row) = event_row(source, event).filter(|_| options.includes(event.process))
        else {
            return Ok(());
        };
        if let Some((device, size)) = freed {
            (row.device, row.size) = (Some(device), size.or(row.size));
        }
        let account = so_far.process(event.process).and_then(|it| it.accounts().get(&row.device?));
        let driver_bytes = account
            .filter(|_| matches!(event.kind, EventKind::Driver(_)))
            .and_then(|account| account.driver.bytes.current());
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
        let ints = [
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
            driver_bytes,
            request.map(|it| it.size),
            request.map(|it| it.stream),
        ];
        let device = device.map(|device| device.to_string());
        let strings = [
            session.and_then(|it| it.hostname.as_deref()),
            identity.and_then(|it| it.job.as_deref()),
            Some(row.event),
            device.as_deref(),
            row.name.as_deref(),
            site.and_then(|it| it.file.as_deref().or(it.library.as_deref())),
            site.and_then(|it| it.function.as_deref()),
        ];
        group.push(ints, strings);
        if group.ints[0].definition_levels.len() == ROWS_PER_GROUP {
            std::mem::take(&mut group).write(&mut writer)
        } else {
            Ok(())
        }
    })?;
    group.write(&mut writer)?;
    Ok(writer.close().map(drop)?)
}

fn event_row<'a>(source: &Source<'a>, event: &'a Event) -> Option<EventRow<'a>> {
    use DriverChange::*;
    let row = |event, device, address, size| EventRow {
        event,
        device,
        address,
        size,
        ..EventRow::default()
    };
    let named = |event, name: Option<&'a str>| EventRow {
        event,
        name: name.map(Cow::from),
        ..EventRow::default()
    };
    let with_totals = |row, totals: Option<PoolTotals>| EventRow {
        allocated: totals.map(|it| it.allocated),
        reserved: totals.map(|it| it.reserved),
        ..row
    };
    Some(match event.kind {
        EventKind::Alloc { device, address, size, totals } => {
            with_totals(row("alloc", Some(device), Some(address), Some(size)), totals)
        }
        EventKind::Free { device, address, size, totals } => with_totals(
            row("free", Some(device), Some(address), Some(size).filter(|&it| it > 0)),
            totals,
        ),
        EventKind::OutOfMemory { device, size, totals } => {
            with_totals(row("out_of_memory", Some(device), None, Some(size)), totals)
        }
        EventKind::Driver(change) => match change {
            Allocated { device, kind, address, size, .. } => {
                let device = if kind == MemoryKind::Pinned { Device::Cpu } else { device };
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
        ref kind if Request::is_encoded_in(kind) => return None,
        EventKind::Call { function, device, size, status, latency } => EventRow {
            name: source.ledger.functions.get(&function).map(Cow::from),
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
            EventRow { gpu: Some(gpu), used, ..named("sample", None) }
        }
        EventKind::Sample(Sample::Host { resident, .. }) => {
            EventRow { used: Some(resident), ..row("sample", Some(Device::Cpu), None, None) }
        }
        EventKind::Polled(Polled::Bytes { device, allocated, reserved }) => EventRow {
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
                EventRow { gpu: alert.gpu, ..row("alert", None, None, Some(alert.bytes)) }
            }
            Fact::Region(region) => EventRow {
                name: Some(Cow::from(&region.name)),
                ..row("region", Some(region.device), None, Some(region.peak))
            },
            fact => return extension_row(Extension::of(fact)?),
        },
    })
}

fn extension_row(extension: Extension) -> Option<EventRow<'static>> {
    let row = |event| EventRow { event, ..EventRow::default() };
    let named = |event, name: String| EventRow { name: Some(name.into()), ..row(event) };
    Some(match extension {
        Extension::TorchVersion(version) => named("torch_version", version),
        Extension::AllocatorSettings { conf, at_run_time } => {
            named(if at_run_time { "set_allocator_settings" } else { "allocator_settings" }, conf)
        }
        Extension::MemoryLimit { device, bytes } => EventRow {
            device: Some(device),
            size: Some(bytes).filter(|&bytes| bytes != Extension::NO_LIMIT),
            ..row("memory_limit")
        },
        Extension::EmptyCache => row("empty_cache"),
        _ => return None,
    })
}

impl RowGroup {
    fn push(
        &mut self,
        ints: [Option<u64>; INT_COLUMNS.len()],
        strings: [Option<&str>; STRING_COLUMNS.len()],
    ) {
        self.ints
            .iter_mut()
            .zip(ints)
            .for_each(|(column, value)| column.push(value.map(|it| it as i64)));
        for (column, text) in self.strings.iter_mut().zip(strings) {
            let known = text.and_then(|text| self.interned.get(text).cloned());
            column.push(known.or_else(|| {
                Some(self.interned.entry(text?.into()).or_insert(text?.into()).clone())
            }));
        }
    }

    fn write<W: Write + Send>(self, writer: &mut SerializedFileWriter<W>) -> Result<()> {
        let mut group = writer.next_row_group()?;
        let (leading, trailing) = self.ints.split_at(LEADING_INT_COLUMNS);
        write_columns::<Int64Type, _>(&mut group, leading)?;
        write_columns::<ByteArrayType, _>(&mut group, &self.strings)?;
        write_columns::<Int64Type, _>(&mut group, trailing)?;
        Ok(group.close().map(drop)?)
    }
}

fn write_columns<T: DataType, W: Write + Send>(
    group: &mut SerializedRowGroupWriter<W>,
    columns: &[Column<T::T>],
) -> Result<()> {
    for Column { values, definition_levels } in columns {
        let mut column = group.next_column()?.context("a column is missing")?;
        column.typed::<T>().write_batch(values, Some(definition_levels), None)?;
        column.close()?;
    }
    Ok(())
}
