//! Telemetry events of version 2, snapshots, and tfmemprof's summary.

use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use crate::analysis::{AlertSummary, DeviceName, DeviceTotals, Sums, seconds};
use crate::export::cell::cell;
use crate::model::words::size;
use crate::model::{AlertKind, Nanos};

const MIB: f64 = 1_048_576.0;

/// One device at one tick.
#[derive(Clone, Copy, Debug)]
pub struct TelemetrySample {
    /// Nanoseconds since 1970.
    pub time: u64,
    pub device_id: i32,
    pub now: Sums,
    /// The peaks since the previous tick.
    pub highest: Sums,
    pub device_used: Option<u64>,
    pub capacity: Option<u64>,
    pub host_used: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum EventType {
    Start,
    Stop,
    Sample,
    Peak,
    Allocation,
    Deallocation,
    Warning,
    Critical,
    /// An OOM.
    Error,
    Cleanup,
}

/// The fields are in the order of the CSV's columns.
#[derive(Clone, Debug, Serialize)]
pub struct TelemetryEvent {
    schema_version: u8,
    timestamp_ns: u64,
    #[serde(skip)]
    kind: EventType,
    /// The name of `kind`.
    pub event_type: &'static str,
    collector: &'static str,
    sampling_interval_ms: u64,
    pid: u32,
    host: String,
    device_id: i32,
    allocator_allocated_bytes: u64,
    allocator_reserved_bytes: u64,
    allocator_active_bytes: u64,
    allocator_inactive_bytes: u64,
    allocator_change_bytes: i64,
    device_used_bytes: u64,
    device_free_bytes: Option<u64>,
    device_total_bytes: Option<u64>,
    pub context: String,
    metadata: Value,
}

/// Turns ticks into events.
#[derive(Default)]
pub struct Telemetry {
    pub moments: Vec<TelemetrySample>,
    pub events: Vec<TelemetryEvent>,
    /// Whether each tick gives a `sample` event, in place of events for changes.
    pub is_sampled: bool,
    pub pid: u32,
    pub interval_ms: u64,
    host: String,
    last_tick: Nanos,
    alerts_seen: usize,
    peak: u64,
}

impl Telemetry {
    pub fn new(pid: u32, interval: Duration, is_sampled: bool) -> Self {
        Self { pid, interval_ms: interval.as_millis() as u64, is_sampled, ..Self::default() }
    }

    pub fn tick(&mut self, totals: &DeviceTotals) {
        let time =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        let ledger = totals.ledger;
        let highest =
            totals.highest_since(std::mem::replace(&mut self.last_tick, ledger.duration + 1));
        let now = totals.current();
        let sample = TelemetrySample {
            time,
            device_id: if let DeviceName::Gpu(gpu) = totals.device { gpu.into() } else { -1 },
            now,
            highest,
            device_used: totals.device_used(),
            capacity: totals.capacity(),
            host_used: ledger.node.resident.current(),
        };
        self.host =
            ledger.session.as_ref().and_then(|it| it.hostname.clone()).unwrap_or("unknown".into());
        let before = self.moments.last().map(|last| last.now.allocated);
        let change =
            before.and_then(|before| now.allocated.checked_signed_diff(before)).unwrap_or(0);
        self.moments.push(sample);
        if before.is_none() && !self.is_sampled {
            self.add(EventType::Start, sample, 0, "Memory tracking started".into());
        }
        if highest.allocated > self.peak && (!self.is_sampled || highest.allocated > now.allocated)
        {
            self.add(
                EventType::Peak,
                TelemetrySample { now: highest, ..sample },
                change,
                format!("New peak memory: {}", size(highest.allocated)),
            );
        }
        self.peak = self.peak.max(highest.allocated);
        match change {
            _ if self.is_sampled => self.add(EventType::Sample, sample, change, "Sample".into()),
            1.. => self.add(
                EventType::Allocation,
                sample,
                change,
                format!("Memory allocated: {}", size(change.unsigned_abs())),
            ),
            ..0 => self.add(
                EventType::Deallocation,
                sample,
                change,
                format!("Memory freed: {}", size(change.unsigned_abs())),
            ),
            0 => {}
        }
        let unseen = (ledger.alert_count
            - std::mem::replace(&mut self.alerts_seen, ledger.alert_count))
        .min(ledger.alerts.len());
        for (time, alert) in ledger.alerts.range(ledger.alerts.len() - unseen..) {
            let summary = AlertSummary::of(ledger, *time, alert);
            let (kind, prefix) = match alert.kind {
                _ if summary.device != totals.device && alert.kind != AlertKind::Cleanup => {
                    continue;
                }
                AlertKind::Warning | AlertKind::Threshold => (EventType::Warning, ""),
                AlertKind::Critical => (EventType::Critical, ""),
                AlertKind::OutOfMemory => (EventType::Error, "OOM detected: "),
                AlertKind::Cleanup => (EventType::Cleanup, ""),
                AlertKind::Cleared | AlertKind::Reclaimable => continue,
            };
            self.add(kind, sample, 0, format!("{prefix}{}", summary.message));
        }
    }

    pub fn stop(&mut self) {
        if let Some(&last) = self.moments.last().filter(|_| !self.is_sampled) {
            self.add(EventType::Stop, last, 0, "Memory tracking stopped".into());
        }
    }

    pub(crate) fn count_events(&self, kinds: &[EventType]) -> u64 {
        self.events.iter().filter(|event| kinds.contains(&event.kind)).count() as u64
    }

    pub fn peak(&self) -> u64 {
        self.peak
    }

    pub fn average(&self) -> f64 {
        self.moments.iter().map(|it| it.now.allocated as f64).sum::<f64>()
            / self.moments.len().max(1) as f64
    }

    pub fn duration(&self) -> f64 {
        self.moments
            .first()
            .zip(self.moments.last())
            .map_or(0.0, |(first, last)| seconds(last.time.saturating_sub(first.time)))
    }

    fn add(&mut self, kind: EventType, sample: TelemetrySample, change: i64, context: String) {
        let TelemetrySample { now: Sums { allocated, reserved, used }, capacity, .. } = sample;
        let reserved = reserved.max(allocated);
        // gpu-memory-profiler's reader wants these to be in order.
        let used = used.max(reserved).min(capacity.unwrap_or(u64::MAX));
        self.events.push(TelemetryEvent {
            schema_version: 2,
            timestamp_ns: sample.time,
            kind,
            event_type: kind.into(),
            collector: "memprof.counters",
            sampling_interval_ms: self.interval_ms,
            pid: self.pid,
            host: self.host.clone(),
            device_id: sample.device_id,
            allocator_allocated_bytes: allocated,
            allocator_reserved_bytes: reserved,
            allocator_active_bytes: allocated,
            allocator_inactive_bytes: reserved - allocated,
            allocator_change_bytes: change,
            device_used_bytes: used,
            device_free_bytes: capacity
                .map(|all| all.saturating_sub(sample.device_used.unwrap_or(0).max(used))),
            device_total_bytes: capacity,
            context,
            metadata: json!({}),
        });
    }
}

pub fn write_events(events: &[TelemetryEvent], is_json: bool, out: impl Write) -> Result<()> {
    if is_json {
        return Ok(serde_json::to_writer_pretty(out, events)?);
    }
    let mut writer = csv::Writer::from_writer(out);
    events.iter().try_for_each(|event| {
        let (host, context) = (cell(&event.host), cell(&event.context));
        writer.serialize(TelemetryEvent { host, context, metadata: "{}".into(), ..event.clone() })
    })?;
    Ok(writer.flush()?)
}

pub fn write_snapshots(
    telemetry: &Telemetry,
    exported: &str,
    is_json: bool,
    out: impl Write,
) -> Result<()> {
    const COLUMNS: [&str; 7] = [
        "timestamp",
        "operation",
        "allocated_memory",
        "reserved_memory",
        "active_memory",
        "inactive_memory",
        "device_id",
    ];
    let mut peaks = Sums::default();
    let snapshots = telemetry.moments.iter().map(|sample| {
        peaks.allocated = peaks.allocated.max(sample.highest.allocated);
        peaks.reserved = peaks.reserved.max(sample.highest.reserved);
        json!({
            "timestamp": seconds(sample.time),
            "allocated_memory": sample.now.allocated,
            "reserved_memory": sample.now.reserved,
            "max_memory_allocated": peaks.allocated,
            "max_memory_reserved": peaks.reserved,
            "active_memory": sample.now.allocated,
            "inactive_memory": sample.now.reserved.saturating_sub(sample.now.allocated),
            "cpu_memory": sample.host_used,
            "device_id": sample.device_id,
            "operation": "monitor",
            "stack_trace": null,
        })
    });
    if is_json {
        let metadata = json!({ "export_time": exported, "num_results": 0, "num_snapshots": telemetry.moments.len() });
        return Ok(serde_json::to_writer_pretty(
            out,
            &json!({ "metadata": metadata, "results": [], "snapshots": snapshots.collect::<Vec<_>>() }),
        )?);
    }
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(COLUMNS)?;
    for snapshot in snapshots {
        writer.serialize(COLUMNS.map(|column| &snapshot[column]))?;
    }
    Ok(writer.flush()?)
}

pub fn write_tensorflow(
    telemetry: &Telemetry,
    threshold: Option<u64>,
    has_events: bool,
    out: impl Write,
) -> Result<()> {
    let alerts =
        telemetry.events.iter().filter(|event| event.kind == EventType::Warning).map(|event| {
            json!({
                "timestamp": seconds(event.timestamp_ns),
                "memory_mb": event.allocator_allocated_bytes as f64 / MIB,
                "threshold_mb": threshold.map(|bytes| bytes as f64 / MIB),
                "message": event.context,
            })
        });
    let mut summary = json!({
        "peak_memory": telemetry.peak as f64 / MIB,
        "average_memory": telemetry.average() / MIB,
        "duration": telemetry.duration(),
        "memory_usage": telemetry.moments.iter().map(|it| it.now.allocated as f64 / MIB).collect::<Vec<_>>(),
        "timestamps": telemetry.moments.iter().map(|it| seconds(it.time)).collect::<Vec<_>>(),
        "alerts": alerts.collect::<Vec<_>>(),
    });
    if has_events {
        summary["events"] = json!(telemetry.events);
    }
    Ok(serde_json::to_writer_pretty(out, &summary)?)
}
