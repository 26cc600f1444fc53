//! Reads how much memory is in use on the node, and by which process on each GPU.

use std::collections::BTreeMap;

use crate::host::{Gpus, UsageByPid};
use crate::model::{Event, Fact, GpuIndex, HostMemory, ProcessId, Sample};

const PID_NAMESPACE_NOTE: &str = "memprof has a PID namespace of its own, so it sees only the processes in that, and a driver \
     before 565 may give their memory under other PIDs. For the whole node, run it in the host's (--pid=host, hostPID).";

/// Usage by PID, for each GPU whose driver lists its processes.
pub type UsageByGpu = BTreeMap<GpuIndex, UsageByPid>;

/// The total memory in use on each GPU and on the host.
pub fn read_node(gpus: &Gpus) -> Vec<Sample> {
    let on_gpus = gpus.indices().map(|gpu| Sample::Gpu { gpu, used: gpus.memory(gpu).used });
    let on_host = HostMemory::read().map(|memory| Sample::Host {
        resident: memory.used,
        private: None,
        peak: None,
    });
    on_gpus.chain(on_host).collect()
}

pub fn read_usage(gpus: &mut Gpus, notes: &mut Vec<Event>) -> UsageByGpu {
    let mut usage = UsageByGpu::new();
    let mut note = |text: String| notes.push(Event::fact(0, ProcessId::NODE, Fact::Note { text }));
    if !gpus.list.is_empty() && !crate::host::process::is_in_root_pid_namespace() {
        note(PID_NAMESPACE_NOTE.into());
    }
    if gpus.list.iter().any(|gpu| gpu.total_bytes.is_none()) {
        note("A GPU does not report its size, as when it shares the host's memory; `cpu` then shows how full that is.".into());
    }
    for gpu in gpus.indices() {
        match gpus.usage_by_pid(gpu) {
            Ok(list) => drop(usage.insert(gpu, list)),
            Err(reason) => note(format!("gpu:{gpu}: {reason}.")),
        }
    }
    usage
}
