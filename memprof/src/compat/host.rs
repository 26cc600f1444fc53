//! Former names in [`crate::host`].

#[deprecated = "renamed to `UsageByPid`"]
pub type Charges = crate::host::UsageByPid;

#[deprecated = "moved to `model::GpuMemory`"]
pub type GpuMemory = crate::model::GpuMemory;

#[deprecated = "moved to `model::HostMemory`"]
pub type HostMemory = crate::model::HostMemory;

#[deprecated = "moved to `model::CounterSource`"]
pub type Source = crate::model::CounterSource;

#[deprecated = "moved to `model::HostInfo`"]
pub type System = crate::model::HostInfo;

#[deprecated = "renamed to `MemoryCgroup`"]
pub type MemoryGroup = crate::host::MemoryCgroup;

impl crate::host::MemoryCgroup {
    #[deprecated = "renamed to `has_new_oom_kill`"]
    pub fn has_killed(&mut self) -> bool {
        self.has_new_oom_kill()
    }
}

impl crate::host::KernelLog {
    #[deprecated = "renamed to `take_oom_kill`"]
    pub fn names(&mut self, pid: u32) -> bool {
        self.take_oom_kill(pid)
    }
}

impl crate::host::Gpus {
    #[deprecated = "renamed to `usage_by_pid`"]
    pub fn charges(
        &mut self,
        gpu: crate::model::GpuIndex,
    ) -> Result<crate::host::UsageByPid, String> {
        self.usage_by_pid(gpu)
    }
}

impl crate::host::SudoUser {
    #[deprecated = "renamed to `drop_privileges`"]
    pub fn assume(&self) -> nix::Result<()> {
        self.drop_privileges()
    }
}

/// Former names in [`crate::host::process`].
pub mod process {
    use crate::host::process::{self, ProcessStat};

    #[deprecated = "renamed to `ProcessStat`"]
    pub type Identity = ProcessStat;

    #[deprecated = "renamed to `stat`"]
    pub fn identify(pid: u32) -> Option<ProcessStat> {
        process::stat(pid)
    }

    #[deprecated = "renamed to `own_overhead`"]
    pub fn own_cost() -> (f64, u64) {
        process::own_overhead()
    }

    #[deprecated = "renamed to `is_in_root_pid_namespace`"]
    pub fn sees_whole_node() -> bool {
        process::is_in_root_pid_namespace()
    }
}
