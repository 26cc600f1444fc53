//! The flags that several commands share. Each set turns into a plain config for the engine.

mod budget;
pub mod parse;
mod report;
mod thresholds;

pub use budget::BudgetOptions;
pub use report::{Format, ReportOptions, TextOptions};
pub use thresholds::ThresholdOptions;
