//! Reads the node without eBPF: processes, GPUs and users.

mod amd;
mod counters;
mod file_version;
mod gpus;
mod job_files;
mod mappings;
mod memory;
mod nvml;
mod oom_killer;
pub mod process;
mod system;
mod timeout;
mod user;

#[doc(hidden)]
pub use crate::compat::host::*;
pub use counters::UsageByPid;
pub use file_version::FileVersion;
pub use gpus::Gpus;
pub use job_files::JobFiles;
pub use mappings::{Mapping, heaps, keep_first_of_each_file, mappings};
pub use memory::ProcessMemory;
pub use oom_killer::{KernelLog, MemoryCgroup};
pub use user::SudoUser;
