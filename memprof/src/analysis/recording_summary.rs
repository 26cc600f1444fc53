//! One recording's part of a summary: its metadata, its node's devices and its alerts.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use super::alerts::AlertSummary;
use super::breakdown::{GpuBreakdown, gpu_breakdown};
use super::caveats;
use super::device_name::DeviceName;
use super::device_view::DeviceView;
use super::node_notes::node_notes;
use super::units::seconds;
use crate::ledger::{Ledger, TimeSeries};
use crate::model::{Level, LossReason};

#[derive(Debug, Serialize)]
pub struct RecordingSummary {
    /// Null in a dump.
    pub path: Option<String>,
    pub hostname: Option<String>,
    pub level: Option<Level>,
    pub imported_from: Option<String>,
    /// Nanoseconds since the Unix epoch.
    #[serde(skip)]
    pub started: u64,
    /// Null if the node's clock was not synchronized.
    pub clock_error_seconds: Option<f64>,
    pub started_at: Option<String>,
    pub duration_seconds: f64,
    pub events: u64,
    /// False if memprof was killed, or is still writing.
    pub closed: bool,
    pub lost_events: BTreeMap<LossReason, u64>,
    pub devices: Vec<NodeDevice>,
    pub alerts: Vec<AlertSummary>,
    pub notes: Vec<String>,
    /// What the recording cannot show.
    pub caveats: Vec<&'static str>,
    /// The recording is long enough to show growth.
    pub has_history: bool,
    /// The fraction of the fullest GPU that was in use at its peak, excluding idle caches.
    pub peak_share_in_use: Option<f64>,
}

/// A whole device, whichever processes use it.
#[derive(Debug, Serialize)]
pub struct NodeDevice {
    pub device: DeviceName,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub total_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub peak_used_bytes: Option<u64>,
    /// The GPU's memory breakdown when the traced processes were last on it.
    pub ledger: Option<GpuBreakdown>,
}

/// `views` are those of all the ledger's processes.
pub(super) fn summarize_recording(
    path: Option<&Path>,
    ledger: &Ledger,
    views: &[DeviceView],
    peak_share_in_use: Option<f64>,
) -> RecordingSummary {
    let session = ledger.session.as_ref();
    let alerts = ledger.alerts.iter().map(|(time, alert)| AlertSummary::of(ledger, *time, alert));
    RecordingSummary {
        path: path.map(|path| path.display().to_string()),
        hostname: session.and_then(|it| it.hostname.clone()),
        level: session.map(|it| it.level),
        imported_from: session.and_then(|it| it.imported_from.clone()),
        started: session.map_or(0, |it| it.started),
        clock_error_seconds: session.and_then(|it| it.clock_error).map(seconds),
        started_at: session.filter(|_| ledger.has_times()).map(|it| {
            humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(it.started))
                .to_string()
        }),
        duration_seconds: seconds(ledger.duration),
        events: ledger.events,
        closed: ledger.closed,
        lost_events: ledger.losses.clone(),
        devices: node_devices(ledger, views),
        alerts: alerts.collect(),
        notes: node_notes(ledger),
        caveats: caveats::list(ledger, views),
        has_history: caveats::has_history(views),
        peak_share_in_use,
    }
}

/// The GPUs, and then the host.
fn node_devices(ledger: &Ledger, views: &[DeviceView]) -> Vec<NodeDevice> {
    let gpus = (0..=u16::MAX).zip(ledger.gpus()).map(|(index, gpu)| {
        let (device, used) = (DeviceName::Gpu(index), ledger.node.gpus.get(&index));
        let on_device = views.iter().filter(|view| view.name == device);
        let pool_peaks = on_device
            .filter_map(|view| Some(view.mapped_peak(view.account.pool.reserved.traced_peak()?)));
        let snapshot = ledger.cards.at_the_end(index);
        NodeDevice {
            device,
            uuid: gpu.uuid.clone(),
            name: gpu.name.clone(),
            total_bytes: gpu.total_bytes,
            used_bytes: used.and_then(TimeSeries::current),
            // The node's samples can miss a peak that a pool is known to have reached.
            peak_used_bytes: used
                .and_then(TimeSeries::peak)
                .map(|sampled| pool_peaks.fold(sampled, u64::max)),
            ledger: snapshot.and_then(|(time, snapshot)| gpu_breakdown(ledger, time, snapshot)),
        }
    });
    let host = NodeDevice {
        device: DeviceName::Cpu,
        uuid: None,
        name: None,
        total_bytes: ledger.session.as_ref().and_then(|it| it.host_total_bytes),
        used_bytes: ledger.node.resident.current(),
        peak_used_bytes: ledger.node.resident.peak(),
        ledger: None,
    };
    gpus.chain([host]).collect()
}
