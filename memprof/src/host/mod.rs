//! Reads the node without eBPF: processes, GPUs and users.

mod amd;
pub(crate) mod confinement;
mod counters;
pub(crate) mod descriptor;
mod exit_watch;
mod file_version;
mod gpus;
mod in_root;
mod job_child;
mod job_file;
mod job_files;
pub(crate) mod job_timeout;
mod job_user;
mod kubelet;
mod mappings;
mod memory;
mod multiprocessors;
mod nvml;
mod oom_killer;
pub mod process;
mod system;
mod timeout;
mod user;

#[doc(hidden)]
pub use crate::compat::host::*;
pub use counters::UsageByPid;
pub(crate) use exit_watch::{ExitWatch, exit_status};
pub use file_version::FileVersion;
pub use gpus::Gpus;
pub(crate) use job_file::JobFile;
pub use job_files::JobFiles;
pub(crate) use job_user::{JobIds, JobUser, drop_capabilities};
pub(crate) use kubelet::container_name;
pub(crate) use mappings::open_failure;
pub use mappings::{Mapping, heaps, keep_first_of_each_file, mappings};
pub use memory::ProcessMemory;
pub(crate) use multiprocessors::Multiprocessors;
pub use oom_killer::{KernelLog, MemoryCgroup};
pub use user::SudoUser;
