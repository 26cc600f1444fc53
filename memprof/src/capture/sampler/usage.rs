//! Reads how much memory is in use on the node, and by which process on each GPU.

use std::collections::BTreeMap;

use super::gpu_poller::Lists;
use crate::host::{Gpus, UsageByPid};
use crate::model::{Event, Fact, GpuIndex, HostMemory, ProcessId, Sample};

const PID_NAMESPACE_NOTE: &str = "memprof has a PID namespace of its own, so it sees only the processes in that, and a driver \
     before 565 may give their memory under other PIDs. For the whole node, run it in the host's (--pid=host, hostPID).";

/// Usage by PID, for each GPU whose driver lists its processes.
pub type UsageByGpu = BTreeMap<GpuIndex, UsageByPid>;

/// The total memory in use on each GPU and on the host.
pub fn read_node(gpus: &Gpus) -> Vec<Sample> {
    let on_gpus = gpus.indices().map(|gpu| Sample::Gpu { gpu, used: gpus.memory(gpu).used });
    on_gpus.chain(read_host()).collect()
}

pub fn read_host() -> Option<Sample> {
    HostMemory::read().map(|it| Sample::Host { resident: it.used, private: None, peak: None })
}

/// Each GPU, and whether it has processes of its own. Under MIG they are its instances'.
pub fn listed_gpus(gpus: &Gpus) -> Vec<(GpuIndex, bool)> {
    let has_list = gpus.list.iter().map(|gpu| gpu.mig_instances(&gpus.list).next().is_none());
    gpus.indices().zip(has_list).collect()
}

/// Lists the processes of every GPU.
pub fn read_usage(gpus: &mut Gpus, notes: &mut Vec<Event>) -> UsageByGpu {
    let listed = listed_gpus(gpus).into_iter().filter(|&(_, has_list)| has_list);
    let lists = listed.map(|(gpu, _)| (gpu, gpus.usage_by_pid(gpu))).collect();
    keep_answers(gpus, lists, notes)
}

/// Returns the lists that the driver gave, and adds notes on what the counters cannot show.
pub fn keep_answers(gpus: &Gpus, lists: Lists, notes: &mut Vec<Event>) -> UsageByGpu {
    let mut usage = UsageByGpu::new();
    let mut note = |text: String| notes.push(Event::fact(0, ProcessId::NODE, Fact::Note { text }));
    if !gpus.list.is_empty() && !crate::host::process::is_in_root_pid_namespace() {
        note(PID_NAMESPACE_NOTE.into());
    }
    if let Some(reason) = gpus.nvml_failure() {
        note(format!("Used bytes on NVIDIA's GPUs are unknown until NVML starts: {reason}."));
    }
    for (gpu, list) in lists {
        if gpus.list[usize::from(gpu)].total_bytes.is_none() {
            note(format!("gpu:{gpu}: the driver does not give its size."));
        }
        match list {
            Ok(list) => drop(usage.insert(gpu, list)),
            Err(reason) => note(format!("gpu:{gpu}: {reason}.")),
        }
    }
    usage
}
