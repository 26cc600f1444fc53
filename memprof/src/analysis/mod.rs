//! Answers questions from a ledger, one file a question. The structures here are the public JSON.

mod alerts;
mod allocation_counts;
mod attribution;
mod blocks;
mod breakdown;
mod budget;
mod calls;
mod caveats;
mod clock;
mod compare;
mod completeness;
mod detail;
mod device_name;
mod device_totals;
mod device_view;
mod devices;
mod findings;
mod harness;
mod heaps;
mod history;
mod holder_name;
mod holders;
mod jobs;
mod module_tree;
mod module_use;
mod node;
mod node_notes;
mod oom_counter;
mod optimization;
mod optimize;
mod plot_data;
mod plots;
mod private_pools;
mod process_summary;
mod ranks;
mod recording_summary;
mod replay;
mod report;
mod report_json;
mod source_line;
mod summary;
mod training;
mod units;
pub mod whatif;

pub use alerts::{AlertSummary, Alerts};
pub(crate) use allocation_counts::AllocationCounts;
pub use attribution::{AllocationStats, FunctionSummary, RangeSummary, SiteSummary, live_blocks};
pub use blocks::{BlockSummary, CacheSummary, SegmentSummary};
pub use breakdown::{Breakdown, GpuBreakdown};
pub use budget::{Budget, Increase, Trigger};
pub(crate) use budget::{join_breaches, new_kind_breaches};
pub use calls::{CallSummary, FailureSummary};
pub(crate) use clock::offsets;
pub use compare::{Change, Comparison, compare};
pub(crate) use completeness::{is_loss, missing_events};
pub use detail::Detail;
pub use device_name::DeviceName;
pub use device_totals::{DeviceTotals, Sums};
pub use device_view::{block_sets, device_names};
pub(crate) use devices::Measure;
pub use devices::{DeviceSummary, Distribution, Point, summarize_devices};
#[cfg(test)]
pub(crate) use findings::memory_kind_by_name;
pub use findings::{Cause, Finding, Kind, PostMortem, Remedy, Severity};
pub(crate) use findings::{NewKind, growth_bytes};
pub use heaps::Heaps;
pub(crate) use history::{History, StackFrame, Stretch};
pub(crate) use holders::by_model;
pub use holders::{
    DeviceHolders, HolderSummary, Holdings, ShapeSummary, SiteHolders, TensorSummary, WalkSummary,
};
pub use jobs::JobSummary;
pub use module_tree::{ModuleBytes, ModuleSummary, ModuleTree};
pub use node::{DeviceInfo, NodeInfo};
pub(crate) use oom_counter::OomCounter;
pub use optimization::Optimization;
pub use optimize::optimize;
pub(crate) use plot_data::is_about;
pub use plot_data::{FunctionRow, PlotData, Track};
pub(crate) use plots::{PlotDetails, Plots};
pub(crate) use private_pools::PrivatePool;
pub use process_summary::{ProcessSummary, ThreadSummary};
pub use recording_summary::{NodeDevice, RecordingSummary};
pub use replay::{HighWaterMarks, Replay, SampleRow};
pub use report::Report;
pub use summary::Summary;
pub(crate) use training::PhaseRow;
pub use training::{StepSummary, TrainingSummary};
pub use units::seconds;

#[doc(hidden)]
pub use crate::compat::analysis::*;

#[cfg(test)]
mod tests;
