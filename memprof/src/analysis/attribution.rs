//! Attributes one process's memory to call sites, functions, ranges and live blocks.

use serde::Serialize;

use super::device_name::DeviceName;
use super::device_view::{BlockSet, device_views};
use super::units::seconds;
use crate::ledger::{
    AllocationSite, AttributionKey, AttributionStats, Ledger, Process, RangeTimes, Stacks, Training,
};
use crate::model::{BlockState, Frame, FrameId, Region, StackId};

/// The stack traces of one process's call sites have this many frames in all. Each takes some 400
/// bytes, which no other part of a summary comes near.
const MAX_SITE_FRAMES: usize = 500_000;

/// One call site on one device.
#[derive(Debug, Serialize)]
pub struct SiteSummary {
    pub device: DeviceName,
    /// The frame's fields are all null for allocations with no stack trace.
    #[serde(flatten)]
    pub frame: Frame,
    pub user_frame: Option<Frame>,
    /// For a driver allocation, the library that made the call.
    pub owner: Option<String>,
    /// False for a driver allocation outside the framework's pool.
    pub in_allocated: bool,
    /// True for the blocks that already existed when memprof attached.
    pub before_tracing: bool,
    pub peak_bytes: u64,
    pub live_bytes: u64,
    pub bytes_at_peak: u64,
    pub allocations: u64,
    /// The stack trace of the site's first allocation. If a process's sites have over 500,000
    /// frames in all, it is empty for the smaller sites.
    pub stack: Vec<Frame>,
}

/// Statistics of the allocations made inside a function, a range or a phase.
#[derive(Debug, Serialize)]
pub struct AllocationStats {
    pub allocations: u64,
    pub allocated_bytes: u64,
    pub freed_bytes: u64,
    pub peak_bytes: u64,
    pub live_bytes: u64,
    /// The device's highest allocated total just after one of these allocations.
    pub peak_total_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct FunctionSummary {
    pub device: DeviceName,
    pub function: Option<String>,
    pub file: Option<String>,
    /// An estimate: the summed time between consecutive allocations made in the function.
    pub busy_seconds: f64,
    #[serde(flatten)]
    pub memory: AllocationStats,
}

#[derive(Debug, Serialize)]
pub struct RangeSummary {
    pub name: String,
    pub calls: u64,
    pub seconds: f64,
    pub devices: Vec<RangeDevice>,
}

#[derive(Debug, Serialize)]
pub struct RangeDevice {
    pub device: DeviceName,
    #[serde(flatten)]
    pub memory: AllocationStats,
}

impl From<AttributionStats> for AllocationStats {
    fn from(stats: AttributionStats) -> Self {
        Self {
            allocations: stats.allocations,
            allocated_bytes: stats.allocated,
            freed_bytes: stats.allocated.saturating_sub(stats.live),
            peak_bytes: stats.peak,
            live_bytes: stats.live,
            peak_total_bytes: stats.highest_total,
        }
    }
}

pub(super) fn frames(stacks: &Stacks, stack: StackId) -> Vec<Frame> {
    stacks.frames(stack).cloned().collect()
}

pub(super) fn site(stacks: &Stacks, stack: StackId) -> Option<Frame> {
    stacks.frame(stacks.stack(stack).site.frame?).cloned()
}

/// The call sites by device, and then by live bytes, largest first.
pub(super) fn sites(stacks: &Stacks, sets: &[BlockSet]) -> Vec<SiteSummary> {
    let frame = |id: Option<FrameId>| stacks.frame(id?).cloned();
    let summarize = |set: &BlockSet, site: &AllocationSite, stats: AttributionStats| {
        let mut location = frame(site.frame).unwrap_or_default();
        location.file = location.file.or(location.library.clone());
        SiteSummary {
            device: set.device,
            frame: location,
            user_frame: frame(site.user_frame),
            owner: site.owner.as_ref().map(|owner| owner.name().to_owned()),
            in_allocated: set.is_allocated,
            before_tracing: site.is_before_tracing,
            peak_bytes: stats.peak,
            live_bytes: stats.live,
            bytes_at_peak: stats.at_peak,
            allocations: stats.allocations,
            stack: Vec::new(),
        }
    };
    let (mut sites, stack_ids): (Vec<_>, Vec<_>) = used_sites(sets)
        .map(|(set, site, stats)| (summarize(set, site, stats), stats.stack))
        .unzip();
    let mut by_size: Vec<_> = sites.iter_mut().zip(stack_ids).collect();
    by_size.sort_by_key(|(site, _)| std::cmp::Reverse(site.peak_bytes));
    let mut room = MAX_SITE_FRAMES;
    for (site, stack) in by_size {
        let Some(left) = room.checked_sub(depth(stacks, stack)) else { break };
        (site.stack, room) = (frames(stacks, stack), left);
    }
    sites.sort_by_key(|site| (site.device, std::cmp::Reverse((site.live_bytes, site.peak_bytes))));
    sites
}

/// Whether [`sites`] leaves out some of the stack traces.
pub(super) fn omits_stacks(stacks: &Stacks, sets: &[BlockSet]) -> bool {
    used_sites(sets).map(|(.., stats)| depth(stacks, stats.stack)).sum::<usize>() > MAX_SITE_FRAMES
}

fn used_sites<'a>(
    sets: &'a [BlockSet],
) -> impl Iterator<Item = (&'a BlockSet<'a>, &'a AllocationSite, AttributionStats)> {
    let sites = |set: &'a BlockSet| set.attribution.sites().map(move |(site, it)| (set, site, it));
    sets.iter().flat_map(sites).filter(|(.., stats)| stats.allocations > 0)
}

fn depth(stacks: &Stacks, stack: StackId) -> usize {
    stacks.stack(stack).stack.frames.len()
}

/// The functions outside the framework, each including its callees.
pub(super) fn functions(stacks: &Stacks, sets: &[BlockSet]) -> Vec<FunctionSummary> {
    let mut functions = Vec::new();
    for set in sets.iter().filter(|set| set.is_allocated) {
        for (key, stats) in set.attribution.entries() {
            if let &AttributionKey::Function(id) = key
                && let Some(frame) = stacks.frame(id)
            {
                let file = frame.file.clone().or(frame.library.clone());
                functions.push(FunctionSummary {
                    device: set.device,
                    function: frame.function.clone(),
                    file,
                    busy_seconds: seconds(stats.busy),
                    memory: stats.into(),
                });
            }
        }
    }
    functions
        .sort_by_key(|function| (function.device, std::cmp::Reverse(function.memory.peak_bytes)));
    functions
}

/// The named ranges, in the order of their first calls.
pub(super) fn ranges(stacks: &Stacks, training: &Training, sets: &[BlockSet]) -> Vec<RangeSummary> {
    let summarize = |(&id, times): (_, &RangeTimes)| {
        let on_device = |set: &BlockSet| {
            Some(RangeDevice {
                device: set.device,
                memory: set.attribution.stats(&AttributionKey::Range(id))?.into(),
            })
        };
        let devices = sets.iter().filter(|set| set.is_allocated).filter_map(on_device).collect();
        RangeSummary {
            name: stacks.range_name(id).to_owned(),
            calls: times.calls,
            seconds: seconds(times.time),
            devices,
        }
    };
    training.ranges.iter().map(summarize).collect()
}

/// The regions, which are measured as a whole: only their net change and their peak are known.
pub(super) fn regions(ledger: &Ledger, process: &Process) -> Vec<RangeSummary> {
    let summarize = |(calls, sum): &(u64, Region)| {
        let device = device_views(ledger, process)
            .find(|view| view.device() == sum.device)
            .map_or(DeviceName::Cpu, |view| view.name);
        let memory = AllocationStats {
            allocations: 0,
            allocated_bytes: sum.allocated,
            freed_bytes: sum.freed,
            peak_bytes: sum.peak,
            live_bytes: sum.allocated.saturating_sub(sum.freed),
            peak_total_bytes: sum.peak,
        };
        RangeSummary {
            name: sum.name.clone(),
            calls: *calls,
            seconds: seconds(sum.duration),
            devices: vec![RangeDevice { device, memory }],
        }
    };
    process.regions.values().map(summarize).collect()
}

#[derive(Debug, Serialize)]
pub struct LiveBlock {
    pub device: DeviceName,
    /// Null for memory that has only a virtual memory handle.
    pub address: Option<u64>,
    pub size: u64,
    /// False for a driver allocation outside the framework's pool.
    pub in_allocated: bool,
    pub site: Option<String>,
}

/// The live blocks, largest first. Below level `tensor`, a pool's blocks come from its last block
/// table, and have no sites.
pub fn live_blocks(ledger: &Ledger, process: &Process) -> Vec<LiveBlock> {
    let mut blocks = Vec::new();
    for view in device_views(ledger, process) {
        for BlockSet { device, is_allocated, attribution } in view.block_sets() {
            blocks.extend(attribution.blocks().map(|(key, size)| {
                let site =
                    attribution.site_of(key).and_then(|site| ledger.stacks.frame(site.frame?));
                let address = Some(key).filter(|&key| key < 1 << 63);
                LiveBlock {
                    device,
                    address,
                    size,
                    in_allocated: is_allocated,
                    site: site.map(Frame::location),
                }
            }));
        }
        let pool = &view.account.pool;
        let from_table =
            pool.table.iter().filter(|_| !pool.allocated.is_used()).flat_map(|it| it.1.blocks());
        blocks.extend(
            from_table.filter(|(.., block)| block.state == BlockState::ActiveAllocated).map(
                |(_, address, block)| LiveBlock {
                    device: view.name,
                    address: Some(address),
                    size: block.size,
                    in_allocated: true,
                    site: None,
                },
            ),
        );
    }
    blocks.sort_by_key(|block| std::cmp::Reverse(block.size));
    blocks
}
