use sysinfo::{MemoryRefreshKind, RefreshKind};

/// The machine and its operating system.
#[derive(Debug, serde::Serialize)]
pub struct System {
    pub hostname: Option<String>,
    pub os: Option<String>,
    pub kernel: Option<String>,
    pub architecture: String,
    pub cpus: Option<usize>,
}

impl System {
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

#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    pub total: u64,
    pub used: u64,
}

impl HostMemory {
    pub fn read() -> Option<Self> {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = sysinfo::System::new_with_specifics(memory).ok()?;
        Some(Self { total: system.total_memory(), used: system.used_memory() })
            .filter(|memory| memory.total > 0)
    }
}
