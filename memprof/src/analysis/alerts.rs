//! Watches a live ledger, and says when a state changes.

use std::collections::BTreeMap;

use serde::Serialize;

use super::rows::{DeviceView, rows};
use super::{DeviceName, seconds};
use crate::ledger::{Ledger, TimeSeries};
use crate::model::words::{percent, size};
use crate::model::{Alert, AlertKind, GpuIndex, Nanos, ProcessId, total};

/// A level is left only this many thousandths below it, so that a figure near it raises one alert.
const HYSTERESIS: u64 = 20;
const WORTH_RECLAIMING: u64 = 20;

#[derive(Debug, Serialize)]
pub struct AlertSummary {
    pub seconds: f64,
    pub kind: AlertKind,
    pub device: DeviceName,
    pub pid: Option<u32>,
    pub bytes: u64,
    pub limit_bytes: Option<u64>,
    pub reclaimable_bytes: Option<u64>,
    pub message: String,
}

#[derive(Default)]
pub struct Alerts {
    /// It also tells of idle caches that fill a GPU.
    pub is_watchdog: bool,
    /// How far back a peak still counts: a training step swings, and must not raise an alert each time.
    pub window: Nanos,
    gpus: BTreeMap<GpuIndex, GpuState>,
    over_threshold: BTreeMap<(ProcessId, DeviceName), bool>,
    failures: BTreeMap<ProcessId, (u64, Nanos)>,
}

#[derive(Clone, Copy)]
struct GpuState {
    kind: AlertKind,
    /// What was in use outside the pools at the last look.
    beside_pools: Option<u64>,
}

impl Alerts {
    pub fn new(is_watchdog: bool, window: Nanos) -> Self {
        Self { is_watchdog, window, ..Self::default() }
    }

    pub fn check(&mut self, ledger: &Ledger) -> Vec<Alert> {
        let mut alerts = self.check_failures(ledger);
        let running = ledger.processes().iter().filter(|process| process.exited.is_none());
        let all: Vec<_> = running.flat_map(|process| rows(ledger, process)).collect();
        for &gpu in ledger.node.gpus.keys() {
            alerts.extend(self.check_gpu(
                ledger,
                gpu,
                &all.iter().filter(|row| row.gpu() == Some(gpu)).collect::<Vec<_>>(),
            ));
        }
        self.over_threshold
            .retain(|&(id, _), _| ledger.process(id).is_some_and(|it| it.exited.is_none()));
        let counts = |row: &&DeviceView| {
            row.name != DeviceName::Cpu
                || !all.iter().any(|it| it.process.id == row.process.id && it.name != row.name)
        };
        let is_host_only = ledger.gpus().is_empty();
        for row in all.iter().filter(counts).filter(|row| {
            row.name != DeviceName::Cpu
                || is_host_only
                || row.account.pool.is_known()
                || row.process.framework.is_some()
        }) {
            alerts
                .extend(ledger.thresholds.bytes.and_then(|limit| self.check_threshold(row, limit)));
        }
        alerts
    }

    fn recent_peak(&self, row: &DeviceView) -> Option<u64> {
        let gauge = row.allocated_bytes().gauge().or(row.used().gauge())?;
        gauge.highest_since(row.ledger.duration.saturating_sub(self.window))
    }

    fn check_gpu(&mut self, ledger: &Ledger, gpu: GpuIndex, rows: &[&DeviceView]) -> Option<Alert> {
        let capacity = ledger.gpus().get(usize::from(gpu))?.total_bytes?;
        let used = ledger.node.gpus.get(&gpu).and_then(TimeSeries::current)?;
        let pools = || rows.iter().filter(|row| row.idle().is_some());
        let tensors = total(pools().filter_map(|row| self.recent_peak(row)));
        let beside_pools = used
            .saturating_sub(total(pools().filter_map(|row| row.account.pool.reserved.current())));
        let largest =
            rows.iter().max_by_key(|row| self.recent_peak(row)).map(|row| row.process.id.pid());
        let idle = pools().filter_map(|row| row.idle()).reduce(u64::saturating_add);

        let state = self
            .gpus
            .entry(gpu)
            .or_insert(GpuState { kind: AlertKind::Cleared, beside_pools: None });
        // The driver's figure and a pool's are read at different moments, so a jump must show twice.
        let earlier = state.beside_pools.replace(beside_pools).filter(|_| idle.is_some());
        let in_use = tensors.saturating_add(beside_pools.min(earlier.unwrap_or(u64::MAX)));
        let level = |kind, thousandths: u16| {
            capacity / 1000
                * u64::from(thousandths).saturating_sub(if state.kind >= kind {
                    HYSTERESIS
                } else {
                    0
                })
        };
        let (warning, critical) = (ledger.thresholds.warning, ledger.thresholds.critical);
        let is_reclaimable = self.is_watchdog && idle >= Some(capacity / WORTH_RECLAIMING);
        let levels = [
            (AlertKind::Critical, critical, in_use),
            (AlertKind::Warning, warning, in_use),
            (AlertKind::Reclaimable, warning, if is_reclaimable { used } else { 0 }),
        ];
        let reached = levels
            .into_iter()
            .find(|&(kind, thousandths, bytes)| bytes > 0 && bytes >= level(kind, thousandths));
        let (kind, thousandths, bytes) = reached.unwrap_or((AlertKind::Cleared, warning, in_use));
        let limit = Some(capacity / 1000 * u64::from(thousandths));
        (std::mem::replace(&mut state.kind, kind) != kind).then_some(Alert {
            kind,
            gpu: Some(gpu),
            pid: largest,
            bytes,
            limit,
            reclaimable: idle,
        })
    }

    fn check_threshold(&mut self, row: &DeviceView, limit: u64) -> Option<Alert> {
        let bytes = self.recent_peak(row)?;
        let was_over = self.over_threshold.entry((row.process.id, row.name)).or_default();
        let is_over = bytes > if *was_over { limit - limit / 1000 * HYSTERESIS } else { limit };
        let kind = if is_over { AlertKind::Threshold } else { AlertKind::Cleared };
        let (gpu, pid) = (row.gpu(), Some(row.process.id.pid()));
        (std::mem::replace(was_over, is_over) != is_over).then_some(Alert {
            kind,
            gpu,
            pid,
            bytes,
            limit: Some(limit),
            reclaimable: row.idle(),
        })
    }

    /// One for each run of failures.
    fn check_failures(&mut self, ledger: &Ledger) -> Vec<Alert> {
        self.failures.retain(|&id, _| ledger.process(id).is_some());
        let mut alerts = Vec::new();
        for process in ledger.processes().iter().filter(|process| process.failures() > 0) {
            let known = self.failures.get(&process.id).copied();
            if known.is_some_and(|(count, _)| count == process.failures()) {
                continue;
            }
            self.failures.insert(process.id, (process.failures(), ledger.duration));
            if known.is_none_or(|(_, time)| ledger.duration - time > self.window) {
                let request = process
                    .incidents
                    .kept
                    .last()
                    .map(|it| it.request)
                    .filter(|_| process.oom_kill.is_none());
                let row = request
                    .and_then(|it| rows(ledger, process).find(|row| row.device() == it.device));
                alerts.push(Alert {
                    kind: AlertKind::OutOfMemory,
                    gpu: row.as_ref().and_then(DeviceView::gpu),
                    pid: Some(process.id.pid()),
                    bytes: request.and_then(|it| it.size).unwrap_or(0),
                    limit: None,
                    reclaimable: row.and_then(|row| row.idle()),
                });
            }
        }
        alerts
    }
}

impl AlertSummary {
    pub fn of(ledger: &Ledger, time: Nanos, alert: &Alert) -> Self {
        let Alert { kind, gpu, pid, bytes, limit, reclaimable } = *alert;
        let device = gpu.map_or(DeviceName::Cpu, DeviceName::Gpu);
        let capacity =
            gpu.and_then(|gpu| ledger.gpus().get(usize::from(gpu))?.total_bytes).unwrap_or(0);
        let share = |bytes: u64| percent(bytes as f64 / capacity.max(1) as f64);
        let (who, level) =
            (pid.map_or("the job".into(), |pid| format!("process {pid}")), limit.unwrap_or(0));
        let message = match kind {
            AlertKind::Warning | AlertKind::Critical => format!(
                "{device} is {} full ({}), past {}",
                share(bytes),
                size(bytes),
                share(level)
            ),
            AlertKind::Reclaimable => format!(
                "{device} is {} full, but {} of that is idle cache",
                share(bytes),
                size(reclaimable.unwrap_or(0))
            ),
            AlertKind::Threshold => {
                format!("{who} holds {} on {device}, past {}", size(bytes), size(level))
            }
            AlertKind::Cleared => {
                format!("{device} is back under {}, at {}", size(level), size(bytes))
            }
            AlertKind::Cleanup => format!("{who} cleaned up, and gave back {}", size(bytes)),
            AlertKind::OutOfMemory => format!("{who} ran out of memory on {device}"),
        };
        Self {
            seconds: seconds(time),
            kind,
            device,
            pid,
            bytes,
            limit_bytes: limit,
            reclaimable_bytes: reclaimable,
            message,
        }
    }
}
