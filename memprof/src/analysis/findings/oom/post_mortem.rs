//! Who held what when a request failed.

use serde::Serialize;

use crate::analysis::attribution::frames;
use crate::analysis::breakdown::ProcessShare;
use crate::analysis::device_view::DeviceView;
use crate::analysis::findings::frame;
use crate::analysis::{DeviceName, seconds};
use crate::ledger::{Failure, OomEvent, Site};
use crate::model::{Frame, total};

/// The instant of one failure.
#[derive(Clone, Debug, Default, Serialize)]
pub struct PostMortem {
    pub seconds: f64,
    /// "framework", the name of the call that failed, or "kernel" for its OOM killer.
    pub failed: String,
    /// It was seen only afterwards, so the live tensors are the allocator's peak.
    pub is_from_peak: bool,
    pub requested_bytes: Option<u64>,
    pub requested_at: Option<Frame>,
    pub stack: Vec<Frame>,
    pub total_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub idle_cache_bytes: Option<u64>,
    pub largest_free_block_bytes: Option<u64>,
    pub unattributed_bytes: u64,
    /// Each is the largest few.
    pub sites: Vec<MemoryConsumer>,
    pub libraries: Vec<MemoryConsumer>,
    pub other_processes: Vec<ProcessShare>,
}

#[derive(Clone, Debug, Serialize)]
pub struct MemoryConsumer {
    pub site: Option<Frame>,
    pub owner: Option<String>,
    pub before_tracing: bool,
    pub bytes: u64,
}

pub(super) fn call_name<'a>(row: &DeviceView<'a>, incident: &OomEvent) -> Option<&'a str> {
    let (Failure::Call(id) | Failure::PoolCall(id)) = incident.request.failure else { return None };
    Some(row.ledger.functions.get(&id).map_or("a driver call", String::as_str))
}

pub(super) fn examine(row: &DeviceView, incident: &OomEvent) -> PostMortem {
    let (ledger, request) = (row.ledger, incident.request);
    let holders = |sites: &[(Site, u64)]| {
        let holder = |(site, bytes): &(Site, u64)| MemoryConsumer {
            site: frame(ledger, site.frame),
            owner: site.owner.as_ref().map(|owner| owner.name().to_owned()),
            before_tracing: site.is_before_tracing,
            bytes: *bytes,
        };
        sites.iter().map(holder).collect()
    };
    let card = row.gpu().and_then(|gpu| incident.cards.get(&gpu));
    let others =
        card.into_iter().flat_map(|card| &card.tenants).filter(|it| it.pid != row.process.id.pid());
    let mut other_processes: Vec<_> = others.map(ProcessShare::from).collect();
    other_processes.sort_by_key(|other| std::cmp::Reverse(other.used_bytes));
    let own = [
        incident.reserved.or(incident.allocated).unwrap_or(0),
        incident.library_bytes,
        incident.unattributed,
    ];
    let taken = total(
        other_processes
            .iter()
            .filter_map(|it| it.used_bytes)
            .chain(own)
            .chain(card.and_then(|card| card.reserved)),
    );
    PostMortem {
        seconds: seconds(request.time),
        failed: call_name(row, incident).unwrap_or("framework").into(),
        is_from_peak: false,
        requested_bytes: request.size,
        requested_at: frame(ledger, ledger.stacks.stack(request.stack).site.frame),
        stack: frames(&ledger.stacks, request.stack),
        total_bytes: row.capacity(),
        free_bytes: row
            .capacity()
            .filter(|_| row.name != DeviceName::Cpu)
            .map(|all| all.saturating_sub(taken)),
        allocated_bytes: incident.allocated,
        idle_cache_bytes: incident
            .reserved
            .zip(incident.allocated)
            .map(|(pool, live)| pool.saturating_sub(live)),
        largest_free_block_bytes: incident.holes.as_ref().map(|holes| holes.largest),
        unattributed_bytes: incident.unattributed,
        sites: holders(&incident.tensors),
        libraries: holders(&incident.libraries),
        other_processes,
    }
}
