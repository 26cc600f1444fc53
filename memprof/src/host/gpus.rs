//! The node's GPUs of every vendor, as one list.

use std::collections::BTreeMap;
use std::path::Path;

use super::amd::Amd;
use super::nvml::Nvidia;
use crate::model::{CounterSource, Gpu, GpuIndex, GpuMemory, HostInfo, HostMemory, NodeReadings};

/// Bytes by PID. The inner `None` is a process whose bytes the driver does not tell.
pub type UsageByPid = BTreeMap<u32, Option<u64>>;

/// One vendor's counters. `index` is into what `gpus` returned.
pub(super) trait Counters: Send {
    fn gpus(&self) -> Vec<Gpu>;
    fn version(&self) -> Option<String>;
    fn memory(&self, index: usize) -> GpuMemory;
    /// The error says why there is no list.
    fn charges(&mut self, index: usize) -> Result<UsageByPid, String>;
}

pub struct Gpus {
    pub list: Vec<Gpu>,
    pub sources: Vec<CounterSource>,
    vendors: Vec<Box<dyn Counters>>,
    /// For each of `list`: its vendor, and its index there.
    places: Vec<(usize, usize)>,
}

impl Gpus {
    pub fn discover() -> Self {
        let mut gpus =
            Self { list: Vec::new(), sources: Vec::new(), vendors: Vec::new(), places: Vec::new() };
        gpus.add("NVML", super::patient::Patient::open(Nvidia::open));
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
                self.places.push((self.vendors.len(), index));
            }
            self.vendors.push(Box::new(counters));
        }
    }

    pub fn indices(&self) -> std::ops::Range<GpuIndex> {
        0..self.list.len() as GpuIndex
    }

    pub fn memory(&self, gpu: GpuIndex) -> GpuMemory {
        let (vendor, index) = self.places[usize::from(gpu)];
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

    pub fn charges(&mut self, gpu: GpuIndex) -> Result<UsageByPid, String> {
        let (vendor, index) = self.places[usize::from(gpu)];
        self.vendors[vendor].charges(index)
    }
}
