//! Why a request for memory failed.

mod cause;
mod post_mortem;

pub use self::cause::Cause;
use self::cause::cause;
pub use self::post_mortem::PostMortem;
use self::post_mortem::{call_name, examine};
use super::cache::{describe_pin, fragmentation_advice};
use super::{Finding, Kind, Severity};
use crate::analysis::device_view::DeviceView;
use crate::analysis::{DeviceName, seconds};
use crate::ledger::{OomEvent, Site};
use crate::model::Device;
use crate::model::words::{self, size};

/// The last failure of each cause.
pub fn find(row: &DeviceView) -> Vec<Finding> {
    let incidents = &row.process.incidents;
    // This pool has no hook with which to say that it gave up.
    let unanswered = incidents
        .pending
        .iter()
        .filter(|it| call_name(row, it).is_some_and(|name| name.contains("Async")));
    let all: Vec<_> = incidents
        .kept
        .iter()
        .chain(unanswered)
        .filter(|it| is_on(row, it))
        .map(|it| explain(row, it))
        .collect();
    let mut findings: Vec<Finding> = Vec::new();
    for finding in all.iter().rev() {
        if findings.iter().all(|known| known.cause != finding.cause) {
            let first = all
                .iter()
                .find(|it| it.cause == finding.cause)
                .and_then(|it| it.post_mortem.as_ref());
            let count = incidents.count.max(all.len() as u64);
            let mut finding = finding.clone();
            if count > 1 {
                finding.summary += &format!(" In all, {} requests failed.", words::count(count));
            }
            findings.push(
                finding.with("failures", count).with("first_seconds", first.map(|it| it.seconds)),
            );
        }
    }
    findings.extend(killed(row));
    findings
}

fn is_on(row: &DeviceView, incident: &OomEvent) -> bool {
    match incident.request.device {
        _ if call_name(row, incident).is_some_and(|name| name.contains("Host")) => {
            row.name == DeviceName::Cpu
        }
        Device::Gpu(ordinal) => row.ordinal == Some(ordinal),
        Device::UnknownGpu => row.name == DeviceName::UnknownGpu && row.ordinal.is_none(),
        Device::Cpu => row.name == DeviceName::Cpu,
    }
}

fn explain(row: &DeviceView, incident: &OomEvent) -> Finding {
    let at_the_peak = incident.at_the_peak();
    let incident = at_the_peak.as_ref().unwrap_or(incident);
    let facts = PostMortem { is_from_peak: at_the_peak.is_some(), ..examine(row, incident) };
    let (cause, blamed) = cause(row, incident, &facts);
    let asker = &row.ledger.stacks.stack(incident.request.stack).site;
    let pin = incident.holes.as_ref().and_then(|holes| holes.pin.as_ref());
    let largest_library = incident.libraries.first().map(|it| &it.0);
    let owner = |site: Option<&Site>| {
        site.and_then(|site| site.owner.as_ref()).map_or("a library", |it| it.name()).to_owned()
    };
    let (amount, all) = (size(blamed), facts.total_bytes.map_or("its memory".into(), size));
    let (site, why, advice): (_, _, &str) = match cause {
        Cause::OversizedRequest => (
            Some(asker),
            format!("That is more than all {all} of {}.", row.name),
            "Check the shapes on this line for a broadcast or a size that was not meant, or do the work in chunks.",
        ),
        Cause::MemoryLimit if row.name == DeviceName::Cpu => (
            Some(asker),
            "The process or its allocator is at a limit of its own.".into(),
            "Raise the limit (ulimit -v or -l, or the framework's own), or hold less on the host.",
        ),
        Cause::MemoryLimit => (
            Some(asker),
            format!(
                "The framework is at a cap of its own, with {} of the GPU free.",
                facts.free_bytes.map_or("part".into(), size)
            ),
            "Raise the cap: torch.cuda.set_per_process_memory_fraction, TensorFlow's memory_limit, or XLA_PYTHON_CLIENT_MEM_FRACTION.",
        ),
        Cause::Fragmentation => {
            let hole = facts
                .largest_free_block_bytes
                .map(|hole| {
                    let lack = facts.requested_bytes.and_then(|asked| asked.checked_sub(hole));
                    let lack = lack.map(|lack| format!(", {} too small", size(lack)));
                    format!(", but the largest hole is {}{}", size(hole), lack.unwrap_or_default())
                })
                .unwrap_or_default();
            let pinned = pin.map(|pin| format!(": {}", describe_pin(pin))).unwrap_or_default();
            (
                pin.and_then(|pin| pin.site.as_ref()).or(Some(asker)),
                format!("Enough is free, with {amount} idle in the pool{hole}{pinned}."),
                fragmentation_advice(
                    row,
                    incident.holes.as_ref().is_some_and(|holes| holes.is_expandable),
                ),
            )
        }
        Cause::CachedByFramework => (
            Some(asker),
            format!(
                "It came from {}, while the framework held {amount} idle in its cache.",
                owner(Some(asker))
            ),
            "Call torch.cuda.empty_cache() before this call, start the library before the pool fills, or cap the pool.",
        ),
        Cause::OutsideFramework => (
            largest_library.or(Some(asker)),
            format!(
                "{amount} is held outside the framework, which does not count it, most of it by {}.",
                owner(largest_library)
            ),
            "Make that library take less, or free its memory first. `memprof run` names the calls that took it.",
        ),
        Cause::OtherProcess => {
            let largest = facts
                .other_processes
                .first()
                .map(|it| format!(", most of it process {} ({})", it.pid, it.title));
            (
                Some(asker),
                format!(
                    "Other processes hold {amount} of the {all}{}.",
                    largest.unwrap_or_default()
                ),
                "End or move that process, or choose another GPU with CUDA_VISIBLE_DEVICES.",
            )
        }
        Cause::LiveTensors => {
            let largest = incident
                .tensors
                .first()
                .or(incident.libraries.first().filter(|_| incident.allocated.is_none()));
            let most = largest
                .filter(|it| it.0.frame.is_some())
                .map(|it| format!(", and this line holds the most: {}", size(it.1)));
            (
                largest.map(|it| &it.0).or(Some(asker)),
                format!(
                    "Live {} hold {amount} of the {all}{}.",
                    if incident.allocated.is_some() { "tensors" } else { "allocations" },
                    most.unwrap_or_default()
                ),
                "Free what is no longer needed, or use a smaller batch, activation checkpointing or a narrower dtype.",
            )
        }
    };
    let request = facts
        .requested_bytes
        .map_or("A request".into(), |bytes| format!("A request for {}", size(bytes)));
    let place = facts
        .requested_at
        .as_ref()
        .map(|frame| format!(" at {}", frame.place()))
        .unwrap_or_default();
    let finding = Finding::new(
        Kind::OutOfMemory,
        Severity::Critical,
        row,
        if cause == Cause::LiveTensors { 0 } else { blamed },
    );
    let doubt = if facts.is_from_peak {
        " That is as of the allocator's peak, since the job has freed memory after the failure. Level driver sees the instant itself."
    } else {
        ""
    };
    let finding = finding
        .at(row.ledger, site)
        .saying(format!("{request} failed on {}{place}. {why}{doubt}", row.name), advice);
    Finding { cause: Some(cause), ..finding.with("requested_bytes", facts.requested_bytes) }
        .with_facts(facts)
}

impl Finding {
    fn with_facts(self, facts: PostMortem) -> Self {
        Self { post_mortem: Some(facts), ..self }
    }
}

fn killed(row: &DeviceView) -> Option<Finding> {
    let (time, limit) = row
        .process
        .oom_kill
        .filter(|_| row.name == DeviceName::Cpu && !row.process.has_torn_down())?;
    let (resident, tensors) =
        (row.process.usage.resident.peak().unwrap_or(0), &row.account.pool.tensors);
    let limit = limit.filter(|&limit| row.capacity().is_none_or(|all| limit < all));
    let (cause, why) = match limit {
        Some(limit) => {
            (Cause::MemoryLimit, format!("its control group reached its limit of {}", size(limit)))
        }
        None if row.share(resident) < 0.3 => {
            (Cause::OtherProcess, "the node ran out of memory".into())
        }
        None if tensors.live() >= resident / 2 => {
            (Cause::LiveTensors, "the node ran out of memory".into())
        }
        None => (Cause::OutsideFramework, "the node ran out of memory".into()),
    };
    let summary = format!(
        "The kernel's OOM killer ended this process, as {why}. It was last seen with {} resident.",
        size(resident)
    );
    let advice = "Ask for more host memory, or hold less: fewer DataLoader workers, a smaller prefetch_factor, or a memory-mapped dataset.";
    let sites = tensors.live_sites();
    let finding = Finding::new(Kind::OutOfMemory, Severity::Critical, row, 0)
        .at(row.ledger, sites.first().map(|it| &it.0));
    let facts = PostMortem {
        seconds: seconds(time),
        failed: "kernel".into(),
        total_bytes: limit.or(row.capacity()),
        allocated_bytes: row.account.pool.allocated.bytes.current(),
        unattributed_bytes: resident.saturating_sub(tensors.live()),
        ..PostMortem::default()
    };
    Some(Finding { cause: Some(cause), ..finding.saying(summary, advice) }.with_facts(facts))
}
