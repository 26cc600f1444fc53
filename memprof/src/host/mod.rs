//! Reads the node without eBPF: processes, GPUs and users.

mod amd;
mod counters;
mod exit_watch;
mod file_version;
mod gpus;
mod job_file;
mod job_files;
pub(crate) mod job_timeout;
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
pub(crate) use exit_watch::{ExitWatch, exit_status};
pub use file_version::FileVersion;
pub(crate) use file_version::is_deleted;
pub use gpus::Gpus;
pub(crate) use job_file::JobFile;
pub use job_files::JobFiles;
pub use mappings::{Mapping, heaps, keep_first_of_each_file, mappings};
pub use memory::ProcessMemory;
pub use oom_killer::{KernelLog, MemoryCgroup};
pub use user::SudoUser;
