//! The result of `--optimize`, which a summary can carry.

use serde::Serialize;

use super::device_name::DeviceName;
use crate::model::Frame;

#[derive(Debug, Serialize)]
pub struct Optimization {
    pub scores: Scores,
    /// The recommendations, largest saving first.
    pub recommendations: Vec<Recommendation>,
}

/// Scores from 0 to 10. A score is null if the recording lacks the data.
#[derive(Debug, Serialize)]
pub struct Scores {
    pub memory_efficiency: Option<f64>,
    pub allocation_pattern: Option<f64>,
    pub peak_usage: Option<f64>,
    pub memory_growth: Option<f64>,
    pub overall: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Recommendation {
    /// How much lower the peak is: of reserved for an allocator's setting, and else of allocated.
    pub saves_bytes: u64,
    /// False if the saving is an estimate.
    pub is_measured: bool,
    pub pid: u32,
    pub device: DeviceName,
    pub site: Option<Frame>,
    pub action: String,
}
