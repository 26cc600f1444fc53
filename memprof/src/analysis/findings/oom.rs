//! Why a request for memory failed.

use serde::Serialize;

use super::cache::{describe_pin, fragmentation_advice};
use super::{Finding, Kind, Severity, frame};
use crate::analysis::breakdown::CardShare;
use crate::analysis::holders::frames;
use crate::analysis::rows::Row;
use crate::analysis::{DeviceName, seconds};
use crate::ledger::{Failure, Incident, Site};
use crate::model::words::{self, size};
use crate::model::{Device, Frame, Library, total};

/// More than any context takes.
const LARGEST_CONTEXT: u64 = 768 << 20;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    LiveTensors,
    Fragmentation,
    CachedByFramework,
    OutsideFramework,
    OtherProcess,
    OversizedRequest,
    MemoryLimit,
}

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
    pub sites: Vec<Holder>,
    pub libraries: Vec<Holder>,
    pub other_processes: Vec<CardShare>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Holder {
    pub site: Option<Frame>,
    pub owner: Option<String>,
    pub before_tracing: bool,
    pub bytes: u64,
}

/// The last failure of each cause.
pub fn find(row: &Row) -> Vec<Finding> {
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

fn call_name<'a>(row: &Row<'a>, incident: &Incident) -> Option<&'a str> {
    let (Failure::Call(id) | Failure::PoolCall(id)) = incident.request.failure else { return None };
    Some(row.ledger.functions.get(&id).map_or("a driver call", String::as_str))
}

fn is_on(row: &Row, incident: &Incident) -> bool {
    match incident.request.device {
        _ if call_name(row, incident).is_some_and(|name| name.contains("Host")) => {
            row.name == DeviceName::Cpu
        }
        Device::Gpu(ordinal) => row.ordinal == Some(ordinal),
        Device::UnknownGpu => row.name == DeviceName::UnknownGpu && row.ordinal.is_none(),
        Device::Cpu => row.name == DeviceName::Cpu,
    }
}

fn examine(row: &Row, incident: &Incident) -> PostMortem {
    let (ledger, request) = (row.ledger, incident.request);
    let holders = |sites: &[(Site, u64)]| {
        let holder = |(site, bytes): &(Site, u64)| Holder {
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
    let mut other_processes: Vec<_> = others.map(CardShare::from).collect();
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

/// With the bytes that are to blame.
fn cause(row: &Row, incident: &Incident, facts: &PostMortem) -> (Cause, u64) {
    let (asked, idle) = (facts.requested_bytes.unwrap_or(0), facts.idle_cache_bytes.unwrap_or(0));
    let has_framework = incident.allocated.is_some();
    let live = incident.allocated.unwrap_or(incident.library_bytes);
    if facts.total_bytes.is_some_and(|all| asked > all) {
        return (Cause::OversizedRequest, 0);
    }
    let is_library = matches!(incident.request.failure, Failure::Call(_));
    let has_not_asked = incident.request.failure == Failure::Framework { asked_driver: false };
    if row.name == DeviceName::Cpu || has_not_asked && row.has(Library::is_gpu_api) {
        // A pool that has taken most of the device at the start is at its limit by design.
        let is_bfc = !row.account.pool.states_totals;
        return if is_bfc && idle >= asked.max(live / 8) {
            (Cause::Fragmentation, idle)
        } else if is_bfc && row.share(total([live, idle])) >= 0.7 {
            (Cause::LiveTensors, live)
        } else {
            (Cause::MemoryLimit, 0)
        };
    }

    let outside = total([
        if has_framework { incident.library_bytes } else { 0 },
        incident.unattributed.saturating_sub(LARGEST_CONTEXT),
    ]);
    let others = total(facts.other_processes.iter().filter_map(|other| other.used_bytes));
    let shortfall = asked.saturating_sub(facts.free_bytes.unwrap_or(0)).max(1);
    if is_library && idle >= shortfall && row.share(idle) >= 0.05 {
        return (Cause::CachedByFramework, idle);
    }
    let suspects = [
        (if is_library { Cause::CachedByFramework } else { Cause::Fragmentation }, idle),
        (Cause::OutsideFramework, if has_framework { outside } else { 0 }),
        (Cause::OtherProcess, others),
    ];
    // To be blamed, it must be large, and the request would have had to fit without it.
    let is_guilty = |&(_, bytes): &(Cause, u64)| {
        row.share(bytes) >= 0.1
            && bytes >= live / 3
            && (bytes >= shortfall || bytes > live.max(asked))
    };
    suspects
        .into_iter()
        .filter(is_guilty)
        .max_by_key(|it| it.1)
        .unwrap_or((Cause::LiveTensors, live))
}

fn explain(row: &Row, incident: &Incident) -> Finding {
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

fn killed(row: &Row) -> Option<Finding> {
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
