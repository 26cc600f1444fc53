//! Imports text logs: nvidia-smi's queries, and PyTorch's messages anywhere in a job's output.

mod job_events;
mod job_log;
mod memory_summary;
mod oom_message;
mod patterns;
mod scan;
mod smi_events;
mod smi_header;
mod smi_rounds;
mod smi_table;
mod traceback;

pub use self::patterns::pattern;
pub use self::scan::read;
pub use self::smi_header::has_header as has_smi_header;

#[cfg(test)]
mod tests;
