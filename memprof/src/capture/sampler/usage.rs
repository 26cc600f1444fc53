//! Reads how much memory is in use on the node, and by which process on each GPU.

use std::collections::BTreeMap;

use crate::host::{Gpus, UsageByPid, confinement};
use crate::model::{Event, Fact, GpuIndex, HostMemory, ProcessId, Sample};

/// Usage by PID, for each GPU whose driver lists its processes.
pub type UsageByGpu = BTreeMap<GpuIndex, UsageByPid>;
/// The lists that one round read, or why the driver gave none.
pub type Lists = BTreeMap<GpuIndex, Result<UsageByPid, String>>;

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
    confinement::notes(!gpus.list.is_empty()).into_iter().for_each(|text| note(text.into()));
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
