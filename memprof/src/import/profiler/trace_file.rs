//! Streams a Chrome trace, and keeps the few kinds of event that say something of memory.

use std::fmt;
use std::io::BufRead;

use anyhow::Result;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::json::explain;
use crate::import::session::MAX_GPUS;
use crate::import::stacks::Interner;
use crate::model::{Device, PoolTotals};

/// The year 2100, in microseconds.
const MAX_TIME: f64 = 4.1e15;
/// `c10::DeviceType::CPU`.
const CPU: u64 = 0;

#[derive(Default)]
pub struct TraceFile {
    /// What to add to a time to count from 1970.
    pub base_time: u64,
    pub hostname: Option<String>,
    pub rank: Option<u32>,
    pub gpus: Vec<DeviceProperties>,
    pub names: Interner<String>,
    pub spans: Vec<Span>,
    pub changes: Vec<Change>,
}

#[derive(Deserialize)]
pub struct DeviceProperties {
    pub id: Option<usize>,
    pub name: Option<String>,
    #[serde(rename = "totalGlobalMem")]
    pub total_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Thread {
    pub pid: u64,
    pub tid: u32,
}

#[derive(Clone, Copy)]
pub struct Span {
    pub start: u64,
    pub end: u64,
    pub thread: Thread,
    pub kind: SpanKind,
    /// An index into [`TraceFile::names`].
    pub name: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SpanKind {
    /// A call from this line of its caller, which older profilers do not give.
    Python {
        line: Option<u32>,
    },
    Range,
    /// The autograd engine runs one node.
    Engine,
}

/// An allocation, a free or an OOM.
#[derive(Clone, Copy)]
pub struct Change {
    pub time: u64,
    pub thread: Thread,
    pub device: Device,
    /// `None` for an OOM.
    pub address: Option<u64>,
    /// Negative for a free.
    pub bytes: i64,
    pub totals: Option<PoolTotals>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TraceEvent {
    name: String,
    cat: String,
    pid: Value,
    tid: Value,
    ts: Value,
    dur: Value,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Arguments {
    addr: Value,
    bytes: Value,
    call_from: Value,
    #[serde(rename = "Device Type")]
    device_type: Value,
    #[serde(rename = "Device Id")]
    device_id: Value,
    #[serde(rename = "Total Allocated")]
    total_allocated: Value,
    #[serde(rename = "Total Reserved")]
    total_reserved: Value,
}

pub fn is_trace(start: &str) -> bool {
    let has = |keys: &[&str]| keys.iter().any(|key| start.contains(&format!("\"{key}\"")));
    match start.trim_start().chars().next() {
        Some('{') => has(&["traceEvents", "deviceProperties"]),
        Some('[') => has(&["ph"]) && has(&["ts"]),
        _ => false,
    }
}

pub fn read(input: impl BufRead) -> Result<TraceFile> {
    let (mut file, mut json) = (TraceFile::default(), serde_json::Deserializer::from_reader(input));
    (&mut file).deserialize(&mut json).and_then(|()| json.end()).map_err(explain)?;
    Ok(file)
}

impl TraceFile {
    /// `None` if it is a memory event that lacks a field.
    fn add(&mut self, event: TraceEvent) -> Option<()> {
        let thread = Thread {
            pid: event.pid.as_u64().unwrap_or(0),
            tid: event.tid.as_u64().map_or(1, |it| (it as u32).max(1)),
        };
        let (time, arguments) = (nanoseconds(&event.ts), event.args.unwrap_or_default());
        let kind = match (&*event.name, &*event.cat) {
            ("[memory]", _) => {
                return self.add_change(time?, thread, Some(address(&arguments.addr)?), &arguments);
            }
            ("[OutOfMemory]", _) => return self.add_change(time?, thread, None, &arguments),
            (_, "python_function") => {
                let line =
                    arguments.call_from.as_str().and_then(|it| it.rsplit_once(':')?.1.parse().ok());
                SpanKind::Python { line }
            }
            (name, _) if name.starts_with("autograd::engine::evaluate_function") => {
                SpanKind::Engine
            }
            (_, "user_annotation") => SpanKind::Range,
            (name, "cpu_op" | "Operator") if name.starts_with("Optimizer.") => SpanKind::Range,
            _ => return Some(()),
        };
        if let Some((start, duration)) = time.zip(nanoseconds(&event.dur)) {
            // A built-in method's name has the address of its object.
            let is_builtin = event.name.starts_with("<built-in");
            let name =
                if is_builtin || kind == SpanKind::Engine { String::new() } else { event.name };
            let name = self.names.insert_full(name).0 as u32;
            self.spans.push(Span { start, end: start + duration.max(1), thread, kind, name });
        }
        Some(())
    }

    fn add_change(
        &mut self,
        time: u64,
        thread: Thread,
        address: Option<u64>,
        arguments: &Arguments,
    ) -> Option<()> {
        let bytes = arguments.bytes.as_i64()?;
        // The host's totals count only from the profiler's start.
        let (device, totals) = if arguments.device_type.as_u64()? == CPU {
            (Device::Cpu, None)
        } else {
            let ordinal = arguments.device_id.as_i64().filter(|&it| it < MAX_GPUS as i64)?.max(0);
            let allocated = arguments.total_allocated.as_u64()?;
            let reserved = arguments.total_reserved.as_u64()?.max(allocated);
            (Device::Gpu(ordinal as u8), Some(PoolTotals { allocated, reserved }))
        };
        self.changes.push(Change { time, thread, device, address, bytes, totals });
        Some(())
    }
}

fn address(value: &Value) -> Option<u64> {
    value.as_u64().or(value.as_i64().map(i64::cast_unsigned))
}

fn nanoseconds(microseconds: &Value) -> Option<u64> {
    let time = microseconds.as_f64().filter(|it| (0.0..MAX_TIME).contains(it))?;
    Some(time as u64 * 1000 + (time.fract() * 1000.0).round() as u64)
}

/// Reads the root, or the list of events.
impl<'de> DeserializeSeed<'de> for &mut TraceFile {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut TraceFile {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list of trace events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut root: A) -> Result<(), A::Error> {
        while let Some(key) = root.next_key::<String>()? {
            match &*key {
                "traceEvents" => root.next_value_seed(&mut *self)?,
                "deviceProperties" => self.gpus = root.next_value()?,
                "baseTimeNanoseconds" => self.base_time = root.next_value()?,
                "host_name" => self.hostname = root.next_value()?,
                "distributedInfo" => {
                    self.rank = root.next_value::<Value>()?["rank"]
                        .as_u64()
                        .and_then(|it| it.try_into().ok())
                }
                _ => drop(root.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            self.add(event).ok_or_else(|| {
                serde::de::Error::custom(
                    "a memory event lacks its address or totals, as before PyTorch 1.10",
                )
            })?;
        }
        Ok(())
    }
}
