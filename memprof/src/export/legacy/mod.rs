//! The layouts of `gpu-memory-profiler` 0.2.2, the tool that memprof replaces.

mod bundle;

pub use bundle::{backend, diagnostic_summary, environment, timeline};
