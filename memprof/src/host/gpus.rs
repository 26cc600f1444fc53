//! The node's GPUs of every vendor, as one list.

use std::path::Path;

use super::amd::Amd;
use super::counters::{Counters, UsageByPid};
use super::nvml::Nvidia;
use super::timeout::WithTimeout;
use crate::model::{CounterSource, Gpu, GpuIndex, GpuMemory, HostInfo, HostMemory, NodeReadings};

pub struct Gpus {
    pub list: Vec<Gpu>,
    pub sources: Vec<CounterSource>,
    vendors: Vec<Box<dyn Counters>>,
    /// For each GPU in `list`: the index of its vendor, and its index among that vendor's GPUs.
    vendor_indices: Vec<(usize, usize)>,
}

impl Gpus {
    pub fn discover() -> Self {
        let mut gpus = Self {
            list: Vec::new(),
            sources: Vec::new(),
            vendors: Vec::new(),
            vendor_indices: Vec::new(),
        };
        gpus.add("NVML", WithTimeout::open(Nvidia::open));
        gpus.add("AMD KFD", Amd::open(Path::new("/sys/class")));
        gpus
    }

    fn add(&mut self, name: &'static str, counters: Result<impl Counters + 'static, String>) {
        let version = counters.as_ref().ok().and_then(Counters::version);
        self.sources.push(CounterSource {
            name,
            available: counters.is_ok(),
            version,
            reason: counters.as_ref().err().cloned(),
        });
        if let Ok(counters) = counters {
            for (index, gpu) in counters.gpus().into_iter().enumerate() {
                self.list.push(gpu);
                self.vendor_indices.push((self.vendors.len(), index));
            }
            self.vendors.push(Box::new(counters));
        }
    }

    pub fn indices(&self) -> std::ops::Range<GpuIndex> {
        0..self.list.len() as GpuIndex
    }

    pub fn memory(&self, gpu: GpuIndex) -> GpuMemory {
        let (vendor, index) = self.vendor_indices[usize::from(gpu)];
        self.vendors[vendor].memory(index)
    }

    /// Reads every GPU's counters, and the host's.
    pub fn read_node(&self) -> NodeReadings {
        NodeReadings {
            host: HostInfo::describe(),
            host_memory: HostMemory::read(),
            sources: self.sources.clone(),
            gpus: self
                .list
                .iter()
                .cloned()
                .zip(self.indices().map(|gpu| self.memory(gpu)))
                .collect(),
        }
    }

    /// Each process's usage of `gpu`, or why the driver gives no list.
    pub fn usage_by_pid(&mut self, gpu: GpuIndex) -> Result<UsageByPid, String> {
        let (vendor, index) = self.vendor_indices[usize::from(gpu)];
        self.vendors[vendor].usage_by_pid(index)
    }
}
