//! A live trace, and what is built on one. Callers describe it with the structs in `config`.

mod alerts;
pub mod bundle;
mod cleanup;
mod config;
pub mod diagnose;
mod feed;
mod flight_recorder;
pub mod frameworks;
mod handler;
mod heap_schedule;
pub mod launch;
mod lifecycle;
pub mod node;
mod pipeline;
pub mod python_holders;
pub mod python_profile;
pub mod python_server;
mod selection;
mod signal_relay;
pub mod signal_witness;
mod signals;
pub mod telemetry;
pub mod top;
mod tracers;

pub use config::{
    AlertConfig, CaptureMethod, FlightRecorderConfig, HeapPolicy, PipelineConfig, ProbeConfig,
    SessionConfig,
};
pub use handler::{SessionHandler, UntilExit};
pub use lifecycle::Session;
pub use pipeline::EventPipeline;
pub use selection::{ProcessFilter, TargetQuery};
