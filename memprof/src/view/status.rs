//! The text of the live status line.

use super::format::{self, bytes, counted};
use crate::analysis::{Detail, DeviceName, summarize_devices};
use crate::ledger::Ledger;
use crate::model::Gap;

/// The totals of the running processes: on the GPUs if any uses one, else on the host.
pub fn status_text(ledger: &Ledger) -> String {
    let running: Vec<_> =
        ledger.processes().iter().filter(|process| process.exited.is_none()).collect();
    let mut devices: Vec<_> = running
        .iter()
        .flat_map(|process| summarize_devices(ledger, process, Detail::default()))
        .collect();
    let uses_gpu = devices.iter().any(|device| device.device != DeviceName::Cpu);
    devices.retain(|device| (device.device != DeviceName::Cpu) == uses_gpu);

    let mut parts = vec![format!(" memprof {}", format::duration(ledger.duration as f64 / 1e9))];
    if ledger.lost_events() > 0 {
        parts.push(format!("{} lost", counted(ledger.lost_events(), "event", "events")));
    }
    if ledger.gaps().any(|gap| matches!(gap, Gap::CollectorDied | Gap::CollectorStalled)) {
        parts.push("collector down".into());
    }
    let numbers = devices
        .iter()
        .map(|device| [device.allocated_bytes, device.reserved_bytes, device.used_bytes]);
    let totals =
        ["allocated", "reserved", "used"].into_iter().enumerate().filter_map(|(index, name)| {
            let total =
                numbers.clone().filter_map(|numbers| numbers[index]).reduce(u64::saturating_add)?;
            Some(format!("{name} {}", bytes(Some(total))))
        });
    let totals: Vec<_> = totals.collect();
    if !totals.is_empty() {
        parts.push(format!("{} {}", if uses_gpu { "gpu" } else { "cpu" }, totals.join(", ")));
    }
    parts.push(counted(running.len() as u64, "process", "processes"));
    parts.join(" | ") + " "
}
