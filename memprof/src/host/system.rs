//! Reads the host's name, OS, CPUs and RAM.

use sysinfo::{MemoryRefreshKind, RefreshKind};

use crate::model::{HostInfo, HostMemory};

impl HostInfo {
    pub fn describe() -> Self {
        Self {
            hostname: sysinfo::System::host_name().ok(),
            os: sysinfo::System::long_os_version().ok(),
            kernel: sysinfo::System::kernel_version().ok(),
            architecture: sysinfo::System::cpu_arch(),
            cpus: aya::util::online_cpus().ok().map(|cpus| cpus.len()),
        }
    }
}

impl HostMemory {
    pub fn read() -> Option<Self> {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = sysinfo::System::new_with_specifics(memory).ok()?;
        Some(Self { total: system.total_memory(), used: system.used_memory() })
            .filter(|memory| memory.total > 0)
    }
}
