//! The layouts of `gpu-memory-profiler` 0.2.2, the tool that memprof replaces.

mod bundle;
mod telemetry;

pub use bundle::{
    FAILURE_EVENTS, backend, diagnostic_summary, environment, failure_files, timeline,
};
pub use telemetry::{Moment, Telemetry, write_events, write_snapshots, write_tensorflow};
