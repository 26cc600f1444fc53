//! A process that the kernel's OOM killer ended.

use crate::analysis::device_name::DeviceName;
use crate::analysis::device_view::DeviceView;
use crate::analysis::findings::finding::{Finding, Kind, Severity};
use crate::analysis::findings::post_mortem::{Cause, PostMortem};
use crate::analysis::units::seconds;
use crate::model::words::size;

/// A victim with less than this share of the node's memory is not to blame.
const MIN_BLAMED_SHARE: f64 = 0.3;

pub(super) fn find(view: &DeviceView) -> Option<Finding> {
    let (process, pool) = (view.process, &view.account.pool);
    let (time, limit) =
        process.oom_kill.filter(|_| view.name == DeviceName::Cpu && !process.has_torn_down())?;
    let resident = process.usage.resident.peak().unwrap_or(0);
    let limit = limit.filter(|&limit| view.capacity().is_none_or(|capacity| limit < capacity));
    let cause = match limit {
        Some(_) => Cause::MemoryLimit,
        None if view.share(resident) < MIN_BLAMED_SHARE => Cause::OtherProcess,
        None if pool.tensors.live() >= resident / 2 => Cause::LiveTensors,
        None => Cause::OutsideFramework,
    };
    let reason = limit.map_or("the node ran out of memory".into(), |limit| {
        format!("its cgroup reached its limit of {}", size(limit))
    });
    let summary = format!(
        "The kernel's OOM killer killed this process, because {reason}. It was last seen with {} \
         resident.",
        size(resident)
    );
    let advice = "Request more host memory, or hold less: fewer DataLoader workers, a smaller \
                  prefetch_factor, or a memory-mapped dataset.";
    let state = PostMortem {
        seconds: seconds(time),
        failed: "kernel".into(),
        total_bytes: limit.or(view.capacity()),
        allocated_bytes: pool.allocated.bytes.current(),
        unattributed_bytes: resident.saturating_sub(pool.tensors.live()),
        ..PostMortem::default()
    };
    let finding = Finding::new(Kind::OutOfMemory, Severity::Critical, view, 0)
        .with_site(view.ledger, pool.tensors.live_sites().first().map(|(site, _)| site))
        .with_text(summary, advice)
        .with_post_mortem(cause, state);
    Some(finding)
}
