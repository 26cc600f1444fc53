//! Imports the PyTorch profiler's `export_chrome_trace()` and `export_memory_timeline()`.

mod events;
mod json;
mod python_stacks;
mod timeline;
mod trace_file;

pub use self::events::read_trace;
pub use self::timeline::{is_timeline, read_timeline};
pub use self::trace_file::is_trace;

#[cfg(test)]
mod tests;
