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

#[derive(Debug, Serialize)]
pub struct Recommendation {
    pub saves_bytes: u64,
    /// False if the saving is estimated from inferred roles and a typical ratio.
    pub is_measured: bool,
    pub pid: u32,
    pub device: DeviceName,
    pub site: Option<Frame>,
    pub action: String,
}
