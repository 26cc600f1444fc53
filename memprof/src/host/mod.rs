//! What the node says of itself, without eBPF: processes, GPUs and users.

mod amd;
mod gpus;
mod mappings;
mod nvml;
pub mod process;
mod system;
mod user;

pub use gpus::{Charges, GpuMemory, Gpus, Source};
pub use mappings::{MappedFile, mapped_files};
pub use system::{HostMemory, System};
pub use user::SudoUser;
