use anyhow::anyhow;

use super::*;
use crate::analysis::{DeviceName, NodeInfo};
use crate::model::{GpuMemory, HostInfo, HostMemory, NodeReadings};

fn info(trace: &mut Trace, probes: &anyhow::Result<()>) -> NodeInfo {
    let memory = GpuMemory { used: Some(3 * GIB), free: Some(5 * GIB), reserved: None };
    let (hostname, os, kernel, architecture, cpus) = Default::default();
    let readings = NodeReadings {
        host: HostInfo { hostname, os, kernel, architecture, cpus },
        host_memory: Some(HostMemory { total: 64 * GIB, used: 4 * GIB }),
        sources: Vec::new(),
        gpus: trace.session().gpus.iter().map(|gpu| (gpu.clone(), memory)).collect(),
    };
    NodeInfo::new(readings, &trace.ledger(), probes)
}

#[test]
fn a_gpu_lists_its_processes_largest_first_and_says_why_one_is_unknown() {
    let mut trace = torch_job(Level::Counters);
    trace.reserve(GIB);
    trace.alloc(256 * MIB);
    let node = info(trace.untraced_process(0, 77, "", 2 * GIB).sample(), &Ok(()));
    let [other, own] = &node.devices[0].processes.as_ref().unwrap()[..] else { panic!("{node:?}") };

    assert_eq!((other.pid, other.allocated_bytes, other.used_bytes), (77, None, Some(2 * GIB)));
    assert!(other.unknown.unwrap().contains("PID namespace"));
    assert_eq!((own.command.as_deref(), own.unknown), (Some("python train.py"), None));
    let sizes = [own.allocated_bytes, own.reserved_bytes, own.used_bytes];
    assert_eq!(sizes.map(|it| it.map(mib)), [256, 1024, 1324].map(Some));
}

#[test]
fn a_driver_that_lists_no_processes_differs_from_an_idle_gpu() {
    let mut trace = Trace::new(Level::Counters, 1, 8 * GIB);
    let count =
        |trace: &mut Trace| info(trace, &Ok(())).devices[0].processes.as_ref().map(Vec::len);
    assert_eq!(count(&mut trace), None);
    assert_eq!(count(trace.sample()), Some(0));
}

#[test]
fn the_host_follows_the_gpus() {
    let node = info(&mut Trace::new(Level::Counters, 2, 8 * GIB), &Ok(()));
    assert_eq!(
        node.devices.iter().map(|it| (it.device, it.free_bytes.unwrap())).collect::<Vec<_>>(),
        [(DeviceName::Gpu(0), 5 * GIB), (DeviceName::Gpu(1), 5 * GIB), (DeviceName::Cpu, 60 * GIB)]
    );
}

#[test]
fn without_probes_only_level_counters_is_available() {
    let node = info(&mut Trace::new(Level::Counters, 0, 0), &Err(anyhow!("no root")));
    assert_eq!(
        node.levels
            .iter()
            .map(|it| (it.level, it.available, it.reason.as_deref()))
            .collect::<Vec<_>>(),
        [
            (Level::Counters, true, None),
            (Level::Driver, false, Some("no root")),
            (Level::Tensor, false, Some("no root")),
        ]
    );
}
