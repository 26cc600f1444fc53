//! Raises an alert when a live ledger crosses a threshold or shows an OOM that harms the job.

use std::collections::BTreeMap;

use serde::Serialize;

use super::device_view::{DeviceView, device_views};
use super::oom_counter::OomCounter;
use super::{DeviceName, seconds};
use crate::ledger::{Ledger, TimeSeries};
use crate::model::words::{percent, size};
use crate::model::{Alert, AlertKind, GpuIndex, Nanos, ProcessId, total};

/// An alert clears this many thousandths below its threshold, so that it does not flap.
const HYSTERESIS: u64 = 20;
/// Idle caches are worth an alert from one part in this many of the GPU.
const RECLAIMABLE_DIVISOR: u64 = 20;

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
    /// The watchdog also alerts when idle caches fill a GPU.
    pub is_watchdog: bool,
    /// How far back a peak still counts: a training step swings, and must not raise an alert each time.
    pub window: Nanos,
    gpus: BTreeMap<GpuIndex, GpuState>,
    over_threshold: BTreeMap<(ProcessId, DeviceName), bool>,
    ooms: OomCounter,
    skips_grace: bool,
    last_oom: BTreeMap<ProcessId, Nanos>,
}

#[derive(Clone, Copy)]
struct GpuState {
    kind: AlertKind,
    /// The bytes in use outside the pools at the previous check.
    outside_pools: Option<u64>,
}

impl Alerts {
    pub fn new(is_watchdog: bool, window: Nanos) -> Self {
        Self { is_watchdog, window, ..Self::default() }
    }

    /// Makes the next check alert on an OOM that the job has had no time to recover from.
    pub(crate) fn skip_grace(&mut self) {
        self.skips_grace = true;
    }

    pub fn check(&mut self, ledger: &Ledger) -> Vec<Alert> {
        let mut alerts = self.check_ooms(ledger);
        let running = ledger.processes().iter().filter(|process| process.exited.is_none());
        let all: Vec<_> = running.flat_map(|process| device_views(ledger, process)).collect();
        for &gpu in ledger.node.gpus.keys() {
            alerts.extend(self.check_gpu(
                ledger,
                gpu,
                &all.iter().filter(|view| view.gpu() == Some(gpu)).collect::<Vec<_>>(),
            ));
        }
        self.over_threshold
            .retain(|&(id, _), _| ledger.process(id).is_some_and(|it| it.exited.is_none()));
        let is_main_device = |view: &&DeviceView| {
            view.name != DeviceName::Cpu
                || !all.iter().any(|it| it.process.id == view.process.id && it.name != view.name)
        };
        let is_host_only = ledger.gpus().is_empty();
        for view in all.iter().filter(is_main_device).filter(|view| {
            view.name != DeviceName::Cpu
                || is_host_only
                || view.account.pool.is_known()
                || view.process.framework.is_some()
        }) {
            alerts.extend(
                ledger.thresholds.bytes.and_then(|limit| self.check_threshold(view, limit)),
            );
        }
        alerts
    }

    fn recent_peak(&self, view: &DeviceView) -> Option<u64> {
        let series = view.allocated_bytes().series().or(view.used().series())?;
        series.highest_since(view.ledger.duration.saturating_sub(self.window))
    }

    fn check_gpu(
        &mut self,
        ledger: &Ledger,
        gpu: GpuIndex,
        views: &[&DeviceView],
    ) -> Option<Alert> {
        let node = ledger.gpus();
        // Under MIG, only an instance can fill up.
        let own = node.get(usize::from(gpu)).filter(|it| it.mig_instances(node).next().is_none());
        let capacity = own?.total_bytes?;
        let used = ledger.node.gpus.get(&gpu).and_then(TimeSeries::current)?;
        let pools = || views.iter().filter(|view| view.idle().is_some());
        let (mut tensors, mut outside_pools) = (0, used);
        for view in pools() {
            let (unmapped, reserved) = (view.unmapped(), view.account.pool.reserved.current());
            let reserved = reserved.unwrap_or(0).saturating_sub(unmapped.reserved);
            let peak = self.recent_peak(view).unwrap_or(0).saturating_sub(unmapped.allocated);
            // A recent peak may date from a sleep that has ended.
            let has_slept = view.sleep().is_some();
            tensors = total([tensors, if has_slept { peak.min(reserved) } else { peak }]);
            outside_pools = outside_pools.saturating_sub(reserved);
        }
        let largest = views
            .iter()
            .max_by_key(|view| self.recent_peak(view))
            .map(|view| view.process.id.pid());
        let idle = pools().filter_map(|view| view.idle()).reduce(u64::saturating_add);

        let state = self
            .gpus
            .entry(gpu)
            .or_insert(GpuState { kind: AlertKind::Cleared, outside_pools: None });
        // The driver's figure and a pool's are read at different moments, so a jump must show twice.
        let earlier = state.outside_pools.replace(outside_pools).filter(|_| idle.is_some());
        let in_use = tensors.saturating_add(outside_pools.min(earlier.unwrap_or(u64::MAX)));
        // Where no request fails, no idle cache is ever given back.
        let in_use = if ledger.has_unified_memory(gpu) { used } else { in_use };
        let level = |kind, thousandths: u16| {
            capacity / 1000
                * u64::from(thousandths).saturating_sub(if state.kind >= kind {
                    HYSTERESIS
                } else {
                    0
                })
        };
        let (warning, critical) = (ledger.thresholds.warning, ledger.thresholds.critical);
        let is_reclaimable = self.is_watchdog && idle >= Some(capacity / RECLAIMABLE_DIVISOR);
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

    fn check_threshold(&mut self, view: &DeviceView, limit: u64) -> Option<Alert> {
        let bytes = self.recent_peak(view)?;
        let was_over = self.over_threshold.entry((view.process.id, view.name)).or_default();
        let is_over = bytes > if *was_over { limit - limit / 1000 * HYSTERESIS } else { limit };
        let kind = if is_over { AlertKind::Threshold } else { AlertKind::Cleared };
        let (gpu, pid) = (view.gpu(), Some(view.process.id.pid()));
        (std::mem::replace(was_over, is_over) != is_over).then_some(Alert {
            kind,
            gpu,
            pid,
            bytes,
            limit: Some(limit),
            reclaimable: view.idle(),
        })
    }

    /// OOMs that follow each other within the window raise one alert.
    fn check_ooms(&mut self, ledger: &Ledger) -> Vec<Alert> {
        self.ooms.prune(ledger);
        self.last_oom.retain(|&id, _| ledger.process(id).is_some());
        let mut alerts = Vec::new();
        // Below level `tensor`, a recovery shows only after two polls, which the window spans.
        let min_grace = (!std::mem::take(&mut self.skips_grace)).then_some(self.window);
        for process in ledger.processes() {
            if !self.ooms.take_harmful(ledger, process, min_grace) {
                continue;
            }
            let previous = self.last_oom.insert(process.id, ledger.duration);
            if previous.is_none_or(|time| ledger.duration - time > self.window) {
                let request = process
                    .incidents
                    .kept
                    .last()
                    .map(|it| it.request)
                    .filter(|_| process.oom_kill.is_none());
                let view = request.and_then(|it| {
                    device_views(ledger, process).find(|view| view.device() == it.device)
                });
                alerts.push(Alert {
                    kind: AlertKind::OutOfMemory,
                    gpu: view.as_ref().and_then(DeviceView::gpu),
                    pid: Some(process.id.pid()),
                    bytes: request.and_then(|it| it.size).unwrap_or(0),
                    limit: None,
                    reclaimable: view.and_then(|view| view.idle()),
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
        let is_unified = gpu.is_some_and(|gpu| ledger.has_unified_memory(gpu));
        let message = match kind {
            AlertKind::Warning | AlertKind::Critical if is_unified => format!(
                "the memory that {device} shares with the host is {} full ({}), past {}; the host can hang when it runs out",
                share(bytes),
                size(bytes),
                share(level)
            ),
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

#[cfg(test)]
mod tests;
