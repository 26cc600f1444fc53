//! The node's GPUs of every vendor, as one list.

use std::path::Path;
use std::time::{Duration, Instant};

use super::amd::Amd;
use super::counters::{Counters, UsageByPid};
use super::nvml::{NOT_INSTALLED, Nvidia};
use super::timeout::{Opening, WithTimeout};
use crate::model::{CounterSource, Gpu, GpuIndex, GpuMemory, HostInfo, HostMemory, NodeReadings};

const NVML: &str = "NVML";
/// Without its persistence daemon, NVML takes seconds to start on a node of many GPUs.
const OPEN_TIMEOUT: Duration = Duration::from_secs(8);
const SLOW_TO_OPEN: &str = "it has not started within 8 s; check that nvidia-smi works, and turn on persistence mode \
     (nvidia-smi -pm 1)";
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
const RESCAN_INTERVAL: Duration = Duration::from_secs(10);

pub struct Gpus {
    pub list: Vec<Gpu>,
    pub sources: Vec<CounterSource>,
    vendors: Vec<Box<dyn Counters>>,
    /// For each GPU in `list`: the index of its vendor, and its index among that vendor's GPUs.
    vendor_indices: Vec<(usize, usize)>,
    /// `None` once NVML has started.
    nvml: Option<NvmlStart>,
    retry_delay: Duration,
    scanned: Instant,
}

enum NvmlStart {
    Pending(Opening<Nvidia>),
    RetryAt(Instant),
}

impl Gpus {
    pub fn discover() -> Self {
        let mut gpus = Self {
            list: Vec::new(),
            sources: Vec::new(),
            vendors: Vec::new(),
            vendor_indices: Vec::new(),
            nvml: None,
            retry_delay: MIN_RETRY_DELAY,
            scanned: Instant::now(),
        };
        gpus.wait_for_nvml(Opening::start(Nvidia::open), OPEN_TIMEOUT);
        gpus.add("AMD KFD", Amd::open(Path::new("/sys/class")));
        gpus
    }

    /// Adds NVIDIA's GPUs at the end of the list if NVML has started since, and returns whether it
    /// did. It never waits. A driver may be installed, or its module loaded, after memprof starts.
    pub(crate) fn adopt_late_nvml(&mut self) -> bool {
        let opening = match self.nvml.take() {
            Some(NvmlStart::Pending(opening)) => opening,
            Some(NvmlStart::RetryAt(time)) if time <= Instant::now() => {
                Opening::start(Nvidia::open)
            }
            other => {
                self.nvml = other;
                return false;
            }
        };
        self.wait_for_nvml(opening, Duration::ZERO);
        self.nvml.is_none()
    }

    /// Adds new MIG instances at the end of the list, and returns whether the list has changed.
    /// Instances do not survive a reboot, so they may be made after the agent has started.
    pub(crate) fn follow_partitions(&mut self) -> bool {
        if self.scanned.elapsed() < RESCAN_INTERVAL {
            return false;
        }
        self.scanned = Instant::now();
        let before = self.list.clone();
        for (vendor, counters) in self.vendors.iter_mut().enumerate() {
            for (index, gpu) in counters.rescan().into_iter().flatten().enumerate() {
                match self.vendor_indices.iter().position(|&it| it == (vendor, index)) {
                    // An instance belongs to the GPU of its minor number, and to none once it is gone.
                    Some(known) if self.list[known].is_mig_instance() => {
                        self.list[known].minor = gpu.uuid.and(gpu.minor)
                    }
                    Some(_) => {}
                    None => {
                        self.list.push(gpu);
                        self.vendor_indices.push((vendor, index));
                    }
                }
            }
        }
        self.list != before
    }

    /// Why NVML has not started, on a node that has it.
    pub(crate) fn nvml_failure(&self) -> Option<&str> {
        let source = self.sources.iter().find(|source| source.name == NVML)?;
        source.reason.as_deref().filter(|&reason| reason != NOT_INSTALLED)
    }

    fn wait_for_nvml(&mut self, opening: Opening<Nvidia>, timeout: Duration) {
        let outcome: Result<WithTimeout<_>, _> = match opening.wait(timeout) {
            Some(outcome) => outcome,
            None => {
                self.nvml = Some(NvmlStart::Pending(opening));
                if timeout.is_zero() {
                    return;
                }
                Err(SLOW_TO_OPEN.to_owned())
            }
        };
        if outcome.is_err() && self.nvml.is_none() {
            self.nvml = Some(NvmlStart::RetryAt(Instant::now() + self.retry_delay));
            self.retry_delay = (2 * self.retry_delay).min(MAX_RETRY_DELAY);
        }
        self.add(NVML, outcome);
    }

    fn add(&mut self, name: &'static str, counters: Result<impl Counters + 'static, String>) {
        let source = CounterSource {
            name,
            available: counters.is_ok(),
            version: counters.as_ref().ok().and_then(Counters::version),
            reason: counters.as_ref().err().cloned(),
        };
        match self.sources.iter_mut().find(|known| known.name == name) {
            Some(known) => *known = source,
            None => self.sources.push(source),
        }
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
