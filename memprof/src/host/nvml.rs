//! NVIDIA's counters. The library is loaded at run time, and any function or query may be missing.

use std::time::{Duration, Instant};

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlMemory_t;

use super::counters::{Counters, UsageByPid};
use crate::model::{Gpu, GpuMemory, Vendor};

/// The graphics list takes milliseconds, under a driver lock that the job needs too.
const SLOW_LISTS_INTERVAL: Duration = Duration::from_secs(2);
/// The kernel's `PID_MAX_LIMIT` (`include/linux/threads.h`), which every real PID is below.
const PID_MAX_LIMIT: u32 = 1 << 22;
const MAX_GPUS: u32 = 256;

pub(super) struct Nvidia {
    nvml: Nvml,
    /// For each GPU, its graphics and MPS processes, and when they were read.
    slow_lists: Vec<Option<(Instant, Vec<ProcessInfo>)>>,
}

impl Nvidia {
    pub fn open() -> Result<Self, String> {
        let nvml = Nvml::init().map_err(|error| match error {
            NvmlError::LibloadingError(_) => {
                "libnvidia-ml.so.1 is not installed; it comes with NVIDIA's driver".to_owned()
            }
            error => format!("{error}; check that nvidia-smi works"),
        })?;
        let count =
            nvml.device_count().map_err(|error| format!("cannot count the GPUs: {error}"))?;
        Ok(Self { nvml, slow_lists: vec![None; count.min(MAX_GPUS) as usize] })
    }

    fn device(&self, index: usize) -> Result<Device<'_>, NvmlError> {
        self.nvml.device_by_index(index as u32)
    }

    /// The total bytes, and how they are divided.
    fn memory_info(&self, index: usize) -> Option<(u64, GpuMemory)> {
        let device = self.device(index).ok()?;
        if let Ok(info) = device.memory_info() {
            return Some((
                info.total,
                GpuMemory {
                    used: Some(info.used),
                    free: Some(info.free),
                    reserved: Some(info.reserved),
                },
            ));
        }
        // Drivers before 510 have only this, and count their own share as used.
        let memory_info_v1 = self.nvml.lib().nvmlDeviceGetMemoryInfo.as_ref().ok()?;
        let mut info = nvmlMemory_t { total: 0, free: 0, used: 0 };
        // SAFETY: the handle is this library's, and `info` is the structure that it fills.
        let status = unsafe { memory_info_v1(device.handle(), &raw mut info) };
        (status == 0).then_some((
            info.total,
            GpuMemory { used: Some(info.used), free: Some(info.free), reserved: None },
        ))
    }
}

impl Counters for Nvidia {
    fn gpus(&self) -> Vec<Gpu> {
        (0..self.slow_lists.len())
            .map(|index| {
                let device = self.device(index).ok();
                let device = device.as_ref();
                Gpu {
                    vendor: Vendor::Nvidia,
                    name: device.and_then(|device| device.name().ok()),
                    uuid: device.and_then(|device| device.uuid().ok()),
                    pci_address: device
                        .and_then(|device| device.pci_info().ok())
                        .map(|pci| pci.bus_id),
                    minor: device.and_then(|device| device.minor_number().ok()),
                    total_bytes: self.memory_info(index).map(|(total, _)| total),
                }
            })
            .collect()
    }

    fn version(&self) -> Option<String> {
        let driver = self.nvml.sys_driver_version().ok()?;
        Some(match self.nvml.sys_cuda_driver_version() {
            Ok(cuda) => format!("driver {driver}, CUDA {}.{}", cuda / 1000, cuda % 1000 / 10),
            Err(_) => format!("driver {driver}"),
        })
    }

    fn memory(&self, index: usize) -> GpuMemory {
        self.memory_info(index).map(|(_, memory)| memory).unwrap_or_default()
    }

    fn usage_by_pid(&mut self, index: usize) -> Result<UsageByPid, String> {
        let explain = |error: NvmlError| format!("NVML lists no processes: {error}");
        let device = self.nvml.device_by_index(index as u32).map_err(explain)?;
        let compute = match device.running_compute_processes() {
            Err(NvmlError::FailedToLoadSymbol(_)) => device.running_compute_processes_v2(),
            list => list,
        };
        // Under MIG, only root gets the whole GPU's list; anyone gets each instance's.
        let compute = compute.or_else(|error| {
            let instances = (0..device.mig_device_count().unwrap_or(0))
                .filter_map(|it| device.mig_device_by_index(it).ok());
            let lists = instances.filter_map(|instance| instance.running_compute_processes().ok());
            lists.reduce(|all, more| [all, more].concat()).ok_or(error)
        });
        let compute = compute.map_err(explain)?;

        let slow = &mut self.slow_lists[index];
        if slow.as_ref().is_none_or(|(read, _)| read.elapsed() >= SLOW_LISTS_INTERVAL) {
            let graphics = device
                .running_graphics_processes()
                .or_else(|_| device.running_graphics_processes_v2());
            let lists = [graphics, device.mps_running_compute_processes()];
            *slow = Some((Instant::now(), lists.into_iter().flatten().flatten().collect()));
        }
        // A process can be on several lists with one figure. The last list is the freshest, and wins.
        let processes = slow.iter().flat_map(|(_, list)| list).chain(&compute);
        Ok(processes
            .filter(|process| (1..PID_MAX_LIMIT).contains(&process.pid))
            .map(|process| match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes)),
                UsedGpuMemory::Unavailable => (process.pid, None),
            })
            .collect())
    }
}
