//! How much a summary includes.

use crate::model::Thresholds;

/// The options of a summary. The default leaves out blocks and timelines.
#[derive(Clone, Copy, Debug, Default)]
pub struct Detail {
    /// Lists each pool's blocks and segments.
    pub blocks: bool,
    /// Gives each device a timeline with this many points.
    pub timeline_points: Option<usize>,
    /// Keeps only each process's totals and largest sites, without stacks, to bound memory use.
    pub is_brief: bool,
    /// Overrides the recording's thresholds.
    pub thresholds: Option<Thresholds>,
}
