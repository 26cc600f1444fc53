//! The figures in PyTorch's OOM message, in each wording since 1.0.

use std::sync::LazyLock;

use regex::Regex;

use super::patterns::{bytes, pattern};
use crate::import::session::MAX_GPUS;
use crate::model::total;

const MAX_PROCESSES: usize = 256;

/// Where a message starts. A terminal may have wrapped it after a few words.
pub static START: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?:CUDA|HIP|XPU) out of memory|Allocation on device"));

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OomMessage {
    pub gpu: u8,
    pub requested: u64,
    pub capacity: Option<u64>,
    pub free: Option<u64>,
    pub allocated: u64,
    /// The `cudaMallocAsync` backend does not give it.
    pub reserved: Option<u64>,
    /// The idle part of private pools, which `reserved` includes.
    pub idle_in_private_pools: u64,
    /// What a memory fraction allows.
    pub limit: Option<u64>,
    /// What the GPU charges the process.
    pub used: Option<u64>,
    /// The process is among `others`, as it is in a container.
    pub is_among_others: bool,
    pub others: Vec<(u32, u64)>,
    pub has_expandable_segments: bool,
}

struct Patterns {
    gpu: Regex,
    requested: Regex,
    capacity: Regex,
    free: Regex,
    allocated: Regex,
    idle: Regex,
    reserved: Regex,
    private: Regex,
    limit: Regex,
    used: Regex,
    other: Regex,
    expandable: Regex,
    asynchronous: Regex,
}

/// These match a message without its spaces.
static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| Patterns {
    gpu: pattern(r"GPU([0-9]+)(?:;|hasatotal)|ondevice([0-9]+)"),
    requested: pattern("TriedtoallocateSIZE|Requested:SIZE"),
    capacity: pattern("totalcapaci?tyofSIZE|;SIZEtotalcapacity|Devicelimit:SIZE"),
    free: pattern(r"ofwhichSIZEisfree|;SIZEfree|\(accordingtoCUDA\):SIZE"),
    allocated: pattern(
        "memorySIZEisallocatedbyPyTorch|;SIZEalreadyallocated|Currentlyallocated:SIZE",
    ),
    idle: pattern(r"andSIZEisreservedbyPyTorchbutunallocated|;SIZEcached\)"),
    reserved: pattern(";SIZEreservedintotalbyPyTorch"),
    private: pattern("withSIZEallocatedinprivatepools"),
    limit: pattern("[;.]SIZEallowed;"),
    used: pattern("thisprocesshasSIZEmemoryinuse"),
    other: pattern("Process([0-9]+)hasSIZEmemoryinuse"),
    expandable: pattern("expandable_segmentsisenabled"),
    asynchronous: pattern(r"\(accordingtoCUDA\):SIZE"),
});

/// A line without its spaces and a box's borders, so that it does not matter where it was wrapped.
pub fn squeezed(line: &str) -> impl Iterator<Item = char> {
    // PyTorch 2.3 prints the GPU's number as a raw byte.
    let digit = |it: char| if it < '\x08' { char::from(b'0' + it as u8) } else { it };
    line.chars().map(digit).filter(|it| it.is_ascii_graphic() && *it != '|')
}

/// `None` until `text`, which is squeezed, has the message's last figure.
pub fn parse(text: &str) -> Option<OomMessage> {
    let patterns = &*PATTERNS;
    let capture =
        |pattern: &Regex| Some(pattern.captures(text)?.iter().skip(1).flatten().next()?.as_str());
    let size = |pattern| bytes(capture(pattern)?);
    // The message counts the idle part of private pools as allocated.
    let idle_in_private_pools = size(&patterns.private).unwrap_or(0);
    let allocated = size(&patterns.allocated)?.saturating_sub(idle_in_private_pools);
    let reserved = size(&patterns.idle).map(|idle| total([allocated, idle_in_private_pools, idle]));
    let reserved = reserved.or(size(&patterns.reserved));
    reserved.or(size(&patterns.asynchronous))?;
    let other = |it: regex::Captures| Some((it[1].parse().ok()?, bytes(&it[2])?));
    let capacity = size(&patterns.capacity);
    // Under WSL, NVML's "not available" is printed as 17179869184.00 GiB. In a container, some drivers give 0.
    let is_known =
        |used: &u64| *used > 0 && capacity.is_none_or(|all| *used <= all.saturating_mul(2));
    let others = patterns.other.captures_iter(text).filter_map(other).filter(|it| is_known(&it.1));
    Some(OomMessage {
        gpu: capture(&patterns.gpu)
            .unwrap_or("0")
            .parse()
            .ok()
            .filter(|&it| usize::from(it) < MAX_GPUS)?,
        requested: size(&patterns.requested)?,
        capacity,
        free: size(&patterns.free),
        allocated,
        reserved: reserved.map(|it| it.max(allocated)),
        idle_in_private_pools,
        limit: size(&patterns.limit),
        used: size(&patterns.used).filter(is_known),
        is_among_others: size(&patterns.used).is_none(),
        others: others.take(MAX_PROCESSES).collect(),
        has_expandable_segments: patterns.expandable.is_match(text),
    })
}
