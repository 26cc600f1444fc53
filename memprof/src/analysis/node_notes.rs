//! A recording's notes, and what a reader must know of GPUs that are not plain cards.

use super::device_name::DeviceName;
use crate::ledger::Ledger;
use crate::model::GpuIndex;

pub(super) fn node_notes(ledger: &Ledger) -> Vec<String> {
    let (node, mut notes) = (ledger.gpus(), ledger.notes.clone());
    for (index, gpu) in (0..=GpuIndex::MAX).zip(node) {
        let name = DeviceName::Gpu(index);
        if ledger.has_unified_memory(index) {
            notes.push(format!(
                "{name} shares the host's memory, so its totals include all else on the host."
            ));
        }
        let instances = gpu.mig_instances(node).map(|it| DeviceName::Gpu(it).to_string());
        let instances = instances.collect::<Vec<_>>().join(", ");
        if !instances.is_empty() {
            notes.push(format!("{name} is in MIG mode. Its instances are {instances}."));
        }
    }
    notes
}
