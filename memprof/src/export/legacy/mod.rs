//! The file formats of `gpu-memory-profiler` 0.2.2, the tool that memprof replaces.

mod bundle;
mod telemetry;
mod versions;

pub use bundle::{FAILURE_EVENTS, backend, diagnostic_summary, failure_files, timeline};
pub(crate) use bundle::{backend_of, environment_file};
pub(crate) use telemetry::EventType;
pub use telemetry::{Telemetry, TelemetrySample, write_events, write_snapshots, write_tensorflow};
pub(crate) use versions::{FrameworkVersion, InstalledVersions};

#[doc(hidden)]
pub use crate::compat::legacy::*;

#[cfg(test)]
mod tests;
