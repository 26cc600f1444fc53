//! Words an OOM's finding, and picks the call site to blame.

use super::cause::{cause, unlisted_bytes};
use super::state::state_at;
use crate::analysis::device_name::DeviceName;
use crate::analysis::device_view::DeviceView;
use crate::analysis::findings::advice::{PoolKind, describe_blocker};
use crate::analysis::findings::finding::{Finding, Kind, Severity};
use crate::analysis::findings::post_mortem::{Cause, PostMortem};
use crate::analysis::harness::Harness;
use crate::ledger::{AllocationSite, OomEvent};
use crate::model::words::{process_name, size};
use crate::model::{AllocatorSettings, total};

struct Explanation<'a> {
    /// `None` blames the site of the failed request.
    site: Option<&'a AllocationSite>,
    reason: String,
    advice: &'static str,
}

pub(super) fn explain(view: &DeviceView, oom: &OomEvent) -> Finding {
    // A peak that does not fit beside the other processes is from another time.
    let others =
        || total(state_at(view, oom).other_processes.iter().filter_map(|it| it.used_bytes));
    let fits = |peak: &OomEvent| {
        view.capacity().is_none_or(|all| total([peak.allocated.unwrap_or(0), others()]) <= all)
    };
    let at_the_peak = oom.at_the_peak().filter(fits);
    let oom = at_the_peak.as_ref().unwrap_or(oom);
    let state = PostMortem { is_from_peak: at_the_peak.is_some(), ..state_at(view, oom) };
    let (cause, bytes) = cause(view, oom, &state);
    let Explanation { site, reason, advice } = explain_cause(view, oom, &state, cause, bytes);

    let harness = Harness::of(&view.ledger.stacks, oom.request.stack);
    let harness = harness.or(Harness::of_command(view.process));
    let advice = match harness.filter(|_| cause == Cause::LiveTensors) {
        Some(harness) => harness.shrinking_advice(),
        None => advice.into(),
    };
    let for_size = state.requested_bytes.map(|it| format!(" for {}", size(it))).unwrap_or_default();
    let at_line =
        state.requested_at.as_ref().map(|it| format!(" at {}", it.location())).unwrap_or_default();
    let mut summary = format!("A request{for_size} failed on {}{at_line}. {reason}", view.name);
    if state.is_from_peak {
        summary += " That is as of the allocator's peak, since the job has freed memory after the \
                    OOM. Level driver records the instant itself.";
    }
    let wasted = if cause == Cause::LiveTensors { 0 } else { bytes };
    Finding::new(Kind::OutOfMemory, Severity::Critical, view, wasted)
        .with_site(view.ledger, site.or(Some(requester(view, oom))))
        .with_text(summary, advice)
        .with_evidence("requested_bytes", state.requested_bytes)
        .with_post_mortem(cause, state)
}

/// `bytes` is what the cause holds.
fn explain_cause<'a>(
    view: &DeviceView,
    oom: &'a OomEvent,
    state: &PostMortem,
    cause: Cause,
    bytes: u64,
) -> Explanation<'a> {
    let room = oom.stated_room().map(|it| format!("{} that the pool could have", size(it)));
    let capacity = state.total_bytes.map(size).or(room).unwrap_or("device's memory".into());
    let (held, limit) = (size(bytes), view.process.allocator_config.limits.get(&view.device()));
    match cause {
        Cause::OversizedRequest if state.total_bytes.is_none() => Explanation {
            site: None,
            reason: format!("That is more than all {capacity}."),
            advice: "Check the shapes on this line for an unintended broadcast or size, or do the \
                     work in chunks. If the GPU is much larger, another process held the rest.",
        },
        Cause::MemoryLimit if oom.stated_free.is_some() && limit.is_none() => Explanation {
            site: None,
            reason: format!(
                "The GPU had {} free, so a limit refused it, or the memory was freed just after.",
                state.free_bytes.map_or("enough".into(), size)
            ),
            advice: "Look for a limit: torch.cuda.set_per_process_memory_fraction, MPS, a shared \
                     GPU's quota or, on Windows, the page file's size.",
        },
        Cause::OtherProcess if unlisted_bytes(oom, state) > bytes / 2 => Explanation {
            site: None,
            reason: format!(
                "About {held} of the {capacity} is held by other processes{}.",
                if oom.unattributed > 0 { "" } else { ", or by this one outside PyTorch's pool" }
            ),
            advice: "Run `memprof top` on the node to see who holds it. Stop or move that process, \
                     or choose another GPU with CUDA_VISIBLE_DEVICES.",
        },
        Cause::OversizedRequest => Explanation {
            site: None,
            reason: format!("That is more than all {capacity} of {}.", view.name),
            advice: "Check the shapes on this line for an unintended broadcast or size, or do the \
                     work in chunks.",
        },
        Cause::MemoryLimit if view.name == DeviceName::Cpu => Explanation {
            site: None,
            reason: "The process or its allocator has reached its memory limit.".into(),
            advice: "Raise the limit (ulimit -v or -l, or the framework's own), or hold less on \
                     the host.",
        },
        Cause::MemoryLimit => Explanation {
            site: None,
            reason: format!(
                "The framework has reached its own memory limit, with {} of the GPU free.",
                state.free_bytes.map_or("part".into(), size)
            ),
            advice: "Raise the limit: torch.cuda.set_per_process_memory_fraction, TensorFlow's \
                     memory_limit, or XLA_PYTHON_CLIENT_MEM_FRACTION.",
        },
        Cause::Fragmentation if oom.idle_in_private_pools > bytes / 2 => Explanation {
            site: None,
            reason: format!(
                "{} is idle in private pools, which serve no other request.",
                size(oom.idle_in_private_pools)
            ),
            advice: "Delete the CUDA graphs or MemPools that are no longer needed, or let them share one pool.",
        },
        Cause::Fragmentation => explain_fragmentation(view, oom, &held),
        Cause::CachedByFramework => Explanation {
            site: None,
            reason: format!(
                "It came from {}, while the framework held {held} idle in its cache.",
                library_name(Some(requester(view, oom)))
            ),
            advice: "Call torch.cuda.empty_cache() before this call, initialize the library before \
                     the pool fills, or limit the pool.",
        },
        Cause::OutsideFramework => {
            let site = oom.libraries.first().map(|(site, _)| site);
            Explanation {
                site,
                reason: format!(
                    "{held} is held outside the framework, which does not count it, most of it by \
                     {}.",
                    library_name(site)
                ),
                advice: "Make that library allocate less, or free its memory first. `memprof run` \
                         names the calls that allocated it.",
            }
        }
        Cause::OtherProcess => {
            let largest = state.other_processes.first();
            let largest =
                largest.map(|it| format!(", most of it {}", process_name(it.pid, &it.title)));
            Explanation {
                site: None,
                reason: format!(
                    "Other processes hold {held} of the {capacity}{}.",
                    largest.unwrap_or_default()
                ),
                advice: "Stop or move that process, or choose another GPU with \
                         CUDA_VISIBLE_DEVICES.",
            }
        }
        Cause::LiveTensors => {
            let (noun, largest) = match oom.allocated {
                Some(_) => ("tensors", oom.tensors.first()),
                None => ("allocations", oom.tensors.first().or(oom.libraries.first())),
            };
            let this_line = largest
                .filter(|(site, _)| site.frame.is_some())
                .map(|&(_, bytes)| format!(", and this line holds the most: {}", size(bytes)))
                .unwrap_or_default();
            Explanation {
                site: largest.map(|(site, _)| site),
                reason: format!("Live {noun} hold {held} of the {capacity}{this_line}."),
                advice: "Free what is no longer needed, or use a smaller batch, activation \
                         checkpointing or a narrower dtype.",
            }
        }
    }
}

fn explain_fragmentation<'a>(view: &DeviceView, oom: &'a OomEvent, idle: &str) -> Explanation<'a> {
    let free_blocks = oom.holes.as_ref();
    let blocker = free_blocks.and_then(|free| free.pin.as_ref());
    let mut reason = format!("Enough is free, with {idle} idle in the pool");
    if let Some(free) = free_blocks {
        reason += &format!(", but the largest free block is {}", size(free.largest));
        if let Some(shortfall) = oom.request.size.and_then(|it| it.checked_sub(free.largest)) {
            reason += &format!(", {} too small", size(shortfall));
        }
    }
    if let Some(blocker) = blocker {
        reason += &format!(": {}", describe_blocker(blocker));
    }
    let conf = view.process.allocator_config.last_conf().and_then(|it| it.parse().ok());
    let is_set = conf.is_some_and(|it: AllocatorSettings| it.expandable_segments);
    let is_expandable = free_blocks.map_or(is_set, |free| free.is_expandable);
    Explanation {
        site: blocker.and_then(|blocker| blocker.site.as_ref()),
        reason: reason + ".",
        advice: PoolKind::of(view.process, is_expandable).fragmentation_advice(),
    }
}

fn requester<'a>(view: &DeviceView<'a>, oom: &OomEvent) -> &'a AllocationSite {
    &view.ledger.stacks.stack(oom.request.stack).site
}

fn library_name(site: Option<&AllocationSite>) -> &str {
    site.and_then(|site| site.owner.as_ref()).map_or("a library", |owner| owner.name())
}
