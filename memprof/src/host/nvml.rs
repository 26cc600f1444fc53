//! NVIDIA's counters. The library is loaded at run time, and any function or query may be missing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlMemory_t;

use super::counters::{Counters, UsageByPid};
use crate::model::{Gpu, GpuMemory, HostMemory, Vendor};

/// The graphics list takes milliseconds, under a driver lock that the job needs too.
const SLOW_LISTS_INTERVAL: Duration = Duration::from_secs(2);
/// The kernel's `PID_MAX_LIMIT` (`include/linux/threads.h`), which every real PID is below.
const PID_MAX_LIMIT: u32 = 1 << 22;
const MAX_GPUS: u32 = 256;
const MAX_MIG_DEVICES: u32 = 64;
const MAX_DEVICES: usize = 1024;

pub(super) const NOT_INSTALLED: &str =
    "libnvidia-ml.so.1 is not installed; it comes with NVIDIA's driver";

pub(super) struct Nvidia {
    nvml: Nvml,
    /// The GPUs in NVML's order, and then their MIG instances.
    devices: Vec<NvidiaDevice>,
}

#[derive(Default)]
struct NvidiaDevice {
    /// NVML's index of the GPU or, for a MIG instance, of its parent.
    index: u32,
    is_in_mig_mode: bool,
    /// For a MIG instance, the index and UUID of each compute instance that shares its memory.
    mig_devices: Vec<(u32, String)>,
    /// The graphics and MPS processes, and when they were read.
    slow_lists: Option<(Instant, Vec<ProcessInfo>)>,
}

impl Nvidia {
    pub fn open() -> Result<Self, String> {
        let nvml = Nvml::init().map_err(|error| match error {
            NvmlError::LibloadingError(_) => NOT_INSTALLED.to_owned(),
            error => format!("{error}; check that nvidia-smi works"),
        })?;
        let count =
            nvml.device_count().map_err(|error| format!("cannot count the GPUs: {error}"))?;
        let gpu = |index| NvidiaDevice { index, ..NvidiaDevice::default() };
        let mut nvidia = Self { nvml, devices: (0..count.min(MAX_GPUS)).map(gpu).collect() };
        nvidia.find_mig_instances();
        Ok(nvidia)
    }

    /// Appends the instances that are new. One that is gone keeps its place.
    fn find_mig_instances(&mut self) {
        let mut found = Vec::new();
        for gpu in self.devices.iter_mut().filter(|it| it.mig_devices.is_empty()) {
            let (index, Ok(parent)) = (gpu.index, self.nvml.device_by_index(gpu.index)) else {
                continue;
            };
            gpu.is_in_mig_mode = parent.mig_mode().map_or(gpu.is_in_mig_mode, |it| it.current != 0);
            if gpu.is_in_mig_mode {
                found.extend(mig_instances(&parent).into_iter().map(|mig_devices| NvidiaDevice {
                    index,
                    is_in_mig_mode: true,
                    mig_devices,
                    slow_lists: None,
                }));
            }
        }
        for instance in found {
            match self.devices.iter().position(|known| known.mig_uuid() == instance.mig_uuid()) {
                Some(known) => self.devices[known].mig_devices = instance.mig_devices,
                None if self.devices.len() < MAX_DEVICES => self.devices.push(instance),
                None => {}
            }
        }
    }

    /// The total bytes, and how they are divided.
    fn memory_info(&self, index: usize) -> Option<(u64, GpuMemory)> {
        let device = &self.devices[index];
        match own_memory(device.handles(&self.nvml).ok()?.first()?) {
            // An integrated GPU, such as GB10, has no memory but the host's.
            Err(NvmlError::NotSupported) if !device.is_in_mig_mode => {
                let HostMemory { total, used } = HostMemory::read()?;
                let free = Some(total.saturating_sub(used));
                Some((total, GpuMemory { used: Some(used), free, reserved: None }))
            }
            memory => memory.ok(),
        }
    }
}

impl NvidiaDevice {
    fn mig_uuid(&self) -> Option<&str> {
        self.mig_devices.first().map(|(_, uuid)| uuid.as_str())
    }

    /// The GPU's one handle, or one for each compute instance.
    fn handles<'a>(&self, nvml: &'a Nvml) -> Result<Vec<Device<'a>>, NvmlError> {
        let gpu = nvml.device_by_index(self.index)?;
        if self.mig_devices.is_empty() {
            return Ok(vec![gpu]);
        }
        // Once the GPU is partitioned anew, the same index is another instance.
        let handle = |(index, uuid): &(u32, String)| match gpu.mig_device_by_index(*index)? {
            device if device.uuid()? == *uuid => Ok(device),
            _ => Err(NvmlError::NotFound),
        };
        self.mig_devices.iter().map(handle).collect()
    }
}

/// The MIG devices of `parent`, grouped by the GPU instance whose memory they share.
fn mig_instances(parent: &Device) -> Vec<Vec<(u32, String)>> {
    let mut instances = BTreeMap::<u32, Vec<_>>::new();
    for index in 0..parent.mig_device_count().unwrap_or(0).min(MAX_MIG_DEVICES) {
        if let Ok(device) = parent.mig_device_by_index(index)
            && let (Ok(id), Ok(uuid)) = (gpu_instance_id(&device), device.uuid())
        {
            instances.entry(id).or_default().push((index, uuid));
        }
    }
    let mut instances: Vec<_> = instances.into_values().collect();
    // `nvidia-smi -L` lists them by index.
    instances.sort();
    instances
}

fn gpu_instance_id(device: &Device) -> Result<u32, NvmlError> {
    let (get, mut id) = (nvml_sym(device.nvml().lib().nvmlDeviceGetGpuInstanceId.as_ref())?, 0);
    // SAFETY: the handle is this library's, and `id` is the integer that it fills.
    nvml_try(unsafe { get(device.handle(), &raw mut id) }).map(|()| id)
}

fn own_memory(device: &Device) -> Result<(u64, GpuMemory), NvmlError> {
    if let Ok(info) = device.memory_info() {
        let (used, free) = (Some(info.used), Some(info.free));
        return Ok((info.total, GpuMemory { used, free, reserved: Some(info.reserved) }));
    }
    // Drivers before 510 have only this, and count their own share as used.
    let memory_info_v1 = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    let mut info = nvmlMemory_t { total: 0, free: 0, used: 0 };
    // SAFETY: the handle is this library's, and `info` is the structure that it fills.
    nvml_try(unsafe { memory_info_v1(device.handle(), &raw mut info) })?;
    Ok((info.total, GpuMemory { used: Some(info.used), free: Some(info.free), reserved: None }))
}

fn compute_processes(device: &Device) -> Result<Vec<ProcessInfo>, NvmlError> {
    match device.running_compute_processes() {
        Err(NvmlError::FailedToLoadSymbol(_)) => device.running_compute_processes_v2(),
        list => list,
    }
}

fn graphics_and_mps_processes(device: &Device) -> Vec<ProcessInfo> {
    let graphics =
        device.running_graphics_processes().or_else(|_| device.running_graphics_processes_v2());
    [graphics, device.mps_running_compute_processes()].into_iter().flatten().flatten().collect()
}

impl Counters for Nvidia {
    fn gpus(&self) -> Vec<Gpu> {
        let describe = |(index, device): (usize, &NvidiaDevice)| {
            let (physical, handles) =
                (self.nvml.device_by_index(device.index).ok(), device.handles(&self.nvml).ok());
            let (physical, own) = (physical.as_ref(), handles.iter().flatten().next());
            Gpu {
                vendor: Vendor::Nvidia,
                name: own.and_then(|it| it.name().ok()),
                uuid: own.and_then(|it| it.uuid().ok()),
                pci_address: physical.and_then(|it| it.pci_info().ok()).map(|pci| pci.bus_id),
                minor: physical.and_then(|it| it.minor_number().ok()),
                total_bytes: self.memory_info(index).map(|(total, _)| total),
            }
        };
        self.devices.iter().enumerate().map(describe).collect()
    }

    fn rescan(&mut self) -> Option<Vec<Gpu>> {
        self.find_mig_instances();
        self.devices.iter().any(|it| it.mig_uuid().is_some()).then(|| self.gpus())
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
        let device = &mut self.devices[index];
        let handles = device.handles(&self.nvml).map_err(|error| match error {
            NvmlError::NotFound if device.mig_uuid().is_some() => {
                "this MIG instance no longer exists".to_owned()
            }
            error => explain(error),
        })?;
        let compute: Result<Vec<_>, _> = handles.iter().map(compute_processes).collect();
        let compute = compute.map_err(explain)?;

        let slow = &mut device.slow_lists;
        if slow.as_ref().is_none_or(|(read, _)| read.elapsed() >= SLOW_LISTS_INTERVAL) {
            let processes = handles.iter().flat_map(graphics_and_mps_processes).collect();
            *slow = Some((Instant::now(), processes));
        }
        // A process can be on several lists with one figure. The last list is the freshest, and wins.
        let processes = slow.iter().map(|(_, list)| list).chain(&compute).flatten();
        Ok(processes
            .filter(|process| (1..PID_MAX_LIMIT).contains(&process.pid))
            .map(|process| match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes)),
                UsedGpuMemory::Unavailable => (process.pid, None),
            })
            .collect())
    }
}
