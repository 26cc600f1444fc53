//! Who held what when a request failed.

use crate::analysis::attribution::frames;
use crate::analysis::breakdown::ProcessShare;
use crate::analysis::device_name::DeviceName;
use crate::analysis::device_view::DeviceView;
use crate::analysis::findings::finding::frame;
use crate::analysis::findings::post_mortem::{MemoryConsumer, PostMortem};
use crate::analysis::units::seconds;
use crate::ledger::{AllocationSite, OomEvent, OomKind};
use crate::model::total;

pub(super) fn state_at(view: &DeviceView, oom: &OomEvent) -> PostMortem {
    let (ledger, request) = (view.ledger, oom.request);
    let consumer = |(site, bytes): &(AllocationSite, u64)| MemoryConsumer {
        site: frame(ledger, site.frame),
        owner: site.owner.as_ref().map(|owner| owner.name().to_owned()),
        before_tracing: site.is_before_tracing,
        bytes: *bytes,
    };
    let snapshot = view.gpu().and_then(|gpu| oom.cards.get(&gpu));
    let listed = snapshot.into_iter().flat_map(|snapshot| &snapshot.tenants);
    let mut other_processes: Vec<_> =
        listed.filter(|it| it.pid != view.process.id.pid()).map(ProcessShare::from).collect();
    other_processes.sort_by_key(|other| std::cmp::Reverse(other.used_bytes));
    let gpu_capacity = view.capacity().filter(|_| view.name != DeviceName::Cpu);
    let (pool, mut unattributed) = (oom.reserved.max(oom.allocated).unwrap_or(0), oom.unattributed);
    // The samples are from just before or after the OOM, and count only as far as there was room.
    if let Some(mut room) = gpu_capacity.and_then(|capacity| capacity.checked_sub(pool)) {
        let others = other_processes.iter_mut().rev().filter_map(|it| it.used_bytes.as_mut());
        let mut sampled: Vec<_> = others.chain([&mut unattributed]).collect();
        sampled.sort();
        for bytes in sampled {
            *bytes = room.min(*bytes);
            room -= *bytes;
        }
    }
    let used = total([
        oom.reserved.or(oom.allocated).unwrap_or(0),
        oom.library_bytes,
        unattributed,
        total(other_processes.iter().filter_map(|other| other.used_bytes)),
        snapshot.and_then(|snapshot| snapshot.reserved).unwrap_or(0),
    ]);
    let rest = gpu_capacity.map(|capacity| capacity.saturating_sub(used));
    // A file that states what was free need not list all that held the rest.
    let unlisted = rest.zip(oom.stated_free).map_or(0, |(rest, free)| rest.saturating_sub(free));
    let failed = match request.failure {
        OomKind::Call(function) | OomKind::PoolCall(function) => {
            ledger.functions.get(&function).map_or("a driver call", String::as_str)
        }
        OomKind::Framework { .. } | OomKind::Counted => "framework",
    };
    PostMortem {
        seconds: seconds(request.time),
        failed: failed.into(),
        is_from_peak: false,
        requested_bytes: request.size,
        requested_at: frame(ledger, ledger.stacks.stack(request.stack).site.frame),
        stack: frames(&ledger.stacks, request.stack),
        total_bytes: view.capacity(),
        free_bytes: if ledger.imported_file().is_some() { oom.stated_free } else { rest },
        allocated_bytes: oom.allocated,
        idle_cache_bytes: oom
            .reserved
            .zip(oom.allocated)
            .map(|(all, live)| all.saturating_sub(live)),
        largest_free_block_bytes: oom.holes.as_ref().map(|free| free.largest),
        unattributed_bytes: unattributed.saturating_add(unlisted),
        sites: oom.tensors.iter().map(consumer).collect(),
        libraries: oom.libraries.iter().map(consumer).collect(),
        other_processes,
    }
}
