//! Who holds one process's memory: by site, by function and by range.

use serde::Serialize;

use super::rows::rows;
use super::{DeviceName, seconds};
use crate::ledger::{
    Attribution, AttributionKey, Holding, Ledger, Process, Site, Stacks, Training,
};
use crate::model::{BlockState, Frame, FrameId, Region, StackId};

/// A set of blocks whose holders are known.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub device: DeviceName,
    /// These are what "allocated" counts, and not other driver allocations beside them.
    pub is_allocated: bool,
    pub attribution: &'a Attribution,
}

#[derive(Debug, Serialize)]
pub struct SiteSummary {
    pub device: DeviceName,
    /// All null for allocations that have no stack.
    #[serde(flatten)]
    pub frame: Frame,
    pub user_frame: Option<Frame>,
    /// For a driver allocation, who made the call.
    pub owner: Option<String>,
    /// False for a driver allocation beside a framework's tensors.
    pub in_allocated: bool,
    /// These are the blocks that were there when memprof attached.
    pub before_tracing: bool,
    pub peak_bytes: u64,
    pub live_bytes: u64,
    pub bytes_at_peak: u64,
    pub allocations: u64,
    /// That of its first allocation.
    pub stack: Vec<Frame>,
}

/// Of the memory that was allocated inside a function or a range.
#[derive(Debug, Serialize)]
pub struct AllocationStats {
    pub allocations: u64,
    pub allocated_bytes: u64,
    pub freed_bytes: u64,
    pub peak_bytes: u64,
    pub live_bytes: u64,
    /// The highest that the device's allocated bytes were just after one of these allocations.
    pub peak_total_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct FunctionSummary {
    pub device: DeviceName,
    pub function: Option<String>,
    pub file: Option<String>,
    /// An estimate: the time between two allocations in a row that were both made in it.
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

impl From<Holding> for AllocationStats {
    fn from(holding: Holding) -> Self {
        Self {
            allocations: holding.allocations,
            allocated_bytes: holding.allocated,
            freed_bytes: holding.allocated.saturating_sub(holding.live),
            peak_bytes: holding.peak,
            live_bytes: holding.live,
            peak_total_bytes: holding.highest_total,
        }
    }
}

pub(super) fn frames(stacks: &Stacks, stack: StackId) -> Vec<Frame> {
    stacks.frames(stack).cloned().collect()
}

pub(super) fn site(stacks: &Stacks, stack: StackId) -> Option<Frame> {
    stacks.frame(stacks.stack(stack).site.frame?).cloned()
}

/// By device, and then those that hold the most at the end first.
pub(super) fn sites(stacks: &Stacks, tables: &[Table]) -> Vec<SiteSummary> {
    let frame = |id: Option<FrameId>| stacks.frame(id?).cloned();
    let summarize = |table: &Table, site: &Site, holding: Holding| {
        let mut place = frame(site.frame).unwrap_or_default();
        place.file = place.file.or(place.library.clone());
        SiteSummary {
            device: table.device,
            frame: place,
            user_frame: frame(site.user_frame),
            owner: site.owner.as_ref().map(|owner| owner.name().to_owned()),
            in_allocated: table.is_allocated,
            before_tracing: site.is_before_tracing,
            peak_bytes: holding.peak,
            live_bytes: holding.live,
            bytes_at_peak: holding.at_peak,
            allocations: holding.allocations,
            stack: frames(stacks, holding.stack),
        }
    };
    let mut sites = Vec::new();
    for table in tables {
        for (holder, holding) in table.attribution.holdings() {
            if let AttributionKey::Site(site) = holder
                && holding.allocations > 0
            {
                sites.push(summarize(table, site, holding));
            }
        }
    }
    sites.sort_by_key(|site| (site.device, std::cmp::Reverse((site.live_bytes, site.peak_bytes))));
    sites
}

/// Each includes what it calls. The framework's own are left out.
pub(super) fn functions(stacks: &Stacks, tables: &[Table]) -> Vec<FunctionSummary> {
    let mut functions = Vec::new();
    for table in tables.iter().filter(|table| table.is_allocated) {
        for (holder, holding) in table.attribution.holdings() {
            if let &AttributionKey::Function(id) = holder
                && let Some(frame) = stacks.frame(id)
            {
                let file = frame.file.clone().or(frame.library.clone());
                functions.push(FunctionSummary {
                    device: table.device,
                    function: frame.function.clone(),
                    file,
                    busy_seconds: seconds(holding.busy),
                    memory: holding.into(),
                });
            }
        }
    }
    functions
        .sort_by_key(|function| (function.device, std::cmp::Reverse(function.memory.peak_bytes)));
    functions
}

/// In the order of their first calls.
pub(super) fn ranges(stacks: &Stacks, training: &Training, tables: &[Table]) -> Vec<RangeSummary> {
    let summarize = |(&id, times): (_, &crate::ledger::RangeTimes)| {
        let on_device = |table: &Table| {
            Some(RangeDevice {
                device: table.device,
                memory: table.attribution.holding(&AttributionKey::Range(id))?.into(),
            })
        };
        let devices =
            tables.iter().filter(|table| table.is_allocated).filter_map(on_device).collect();
        RangeSummary {
            name: stacks.range_name(id).to_owned(),
            calls: times.calls,
            seconds: seconds(times.time),
            devices,
        }
    };
    training.ranges.iter().map(summarize).collect()
}

/// Those that were measured as wholes, of which only the net change and the peak are known.
pub(super) fn regions(ledger: &Ledger, process: &Process) -> Vec<RangeSummary> {
    let summarize = |(calls, sum): &(u64, Region)| {
        let device = rows(ledger, process)
            .find(|row| row.device() == sum.device)
            .map_or(DeviceName::Cpu, |row| row.name);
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
    /// Null for memory that is known by its handle.
    pub address: Option<u64>,
    pub size: u64,
    /// False for a driver allocation beside a framework's tensors.
    pub in_allocated: bool,
    pub site: Option<String>,
}

/// Largest first. Below level `tensor`, a pool's are those of its last table, and have no sites.
pub fn live_blocks(ledger: &Ledger, process: &Process) -> Vec<LiveBlock> {
    let mut blocks = Vec::new();
    for row in rows(ledger, process) {
        for Table { device, is_allocated, attribution } in row.tables() {
            blocks.extend(attribution.blocks().map(|(key, size)| {
                let site =
                    attribution.site_of(key).and_then(|site| ledger.stacks.frame(site.frame?));
                let address = Some(key).filter(|&key| key < 1 << 63);
                LiveBlock {
                    device,
                    address,
                    size,
                    in_allocated: is_allocated,
                    site: site.map(Frame::place),
                }
            }));
        }
        let pool = &row.account.pool;
        let tabled =
            pool.table.iter().filter(|_| !pool.allocated.is_used()).flat_map(|it| it.1.blocks());
        blocks.extend(tabled.filter(|(.., block)| block.state == BlockState::ActiveAllocated).map(
            |(_, address, block)| LiveBlock {
                device: row.name,
                address: Some(address),
                size: block.size,
                in_allocated: true,
                site: None,
            },
        ));
    }
    blocks.sort_by_key(|block| std::cmp::Reverse(block.size));
    blocks
}
