//! The flags that the live commands share, with each other and with the file commands.

pub mod parse;
mod pipeline;
mod trace;

pub use pipeline::PipelineOptions;
pub use trace::{ProbeOptions, RecordingOptions, TargetOptions};

pub use crate::cli::options::{BudgetOptions, Format, ReportOptions, TextOptions};

#[cfg(test)]
mod tests;
