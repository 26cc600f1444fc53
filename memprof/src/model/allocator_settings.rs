//! The settings of PyTorch's allocator, in the syntax of `PYTORCH_ALLOC_CONF`, and the size of block
//! that they give a request (`c10/core/AllocatorConfig.h`).

use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context as _, Result, bail, ensure};

const MIB: u64 = 1 << 20;
const MIN_BLOCK_BYTES: u64 = 512;
/// A larger block belongs to the large pool.
pub const MAX_SMALL_BLOCK_BYTES: u64 = MIB;
const DEFAULT_LARGE_SEGMENT_BYTES: u64 = 20 * MIB;
/// Larger sizes are cut to this, so that no sum of them overflows.
const MAX_MIB: u64 = 1 << 28;
/// `roundup_power2_divisions` has a value for each power of two from 1 MiB to 32 GiB.
const INTERVALS: usize = 16;

/// The keys that PyTorch knows, and that do not change where a block is placed.
const OTHER_KEYS: [&str; 13] = [
    "expandable_segments_reserve_by_class",
    "graph_capture_record_stream_reuse",
    "pinned_free_catch_all",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "expandable_segments_reserve",
];

#[derive(Clone, Debug, PartialEq)]
pub struct AllocatorSettings {
    pub expandable_segments: bool,
    pub max_split_size: Option<u64>,
    pub large_segment_size: u64,
    pub max_non_split_rounding: Option<u64>,
    pub garbage_collection_threshold: Option<f64>,
    pub memory_fraction: Option<f64>,
    divisions: [u64; INTERVALS],
}

impl Default for AllocatorSettings {
    fn default() -> Self {
        Self {
            expandable_segments: false,
            max_split_size: None,
            large_segment_size: DEFAULT_LARGE_SEGMENT_BYTES,
            max_non_split_rounding: None,
            garbage_collection_threshold: None,
            memory_fraction: None,
            divisions: [0; INTERVALS],
        }
    }
}

impl FromStr for AllocatorSettings {
    type Err = anyhow::Error;

    fn from_str(conf: &str) -> Result<Self> {
        Self::default().updated(conf)
    }
}

impl AllocatorSettings {
    /// The defaults, with or without expandable segments.
    pub fn plain(expandable_segments: bool) -> Self {
        Self { expandable_segments, ..Self::default() }
    }

    /// The settings after PyTorch has parsed `conf`. It resets three of them first.
    pub fn updated(&self, conf: &str) -> Result<Self> {
        let mut new = Self {
            max_split_size: None,
            garbage_collection_threshold: None,
            divisions: [0; INTERVALS],
            ..self.clone()
        };
        let conf: String = conf.split_whitespace().collect();
        let mut rest = conf.as_str();
        while !rest.is_empty() {
            let (key, tail) = rest.split_once(':').with_context(|| {
                format!("`{rest}` is not key:value, as in expandable_segments:True")
            })?;
            let list_end = tail.starts_with('[').then(|| tail.find(']')).flatten().unwrap_or(0);
            let end = tail[list_end..].find(',').map_or(tail.len(), |comma| list_end + comma);
            new.set(key, &tail[..end])?;
            rest = tail.get(end + 1..).unwrap_or_default();
        }
        let sizes = [
            ("max_split_size_mb", new.max_split_size),
            ("max_non_split_rounding_mb", new.max_non_split_rounding),
        ];
        for (key, size) in sizes {
            let min = new.large_segment_size;
            ensure!(size.is_none_or(|it| it >= min), "{key} must be at least {}", min / MIB);
        }
        Ok(new)
    }

    /// What the memory fraction allows on a device of this size.
    pub fn limit(&self, device_bytes: u64) -> Option<u64> {
        self.memory_fraction.map(|it| (it * device_bytes as f64) as u64)
    }

    /// Into how many equal steps the sizes between two powers of two are rounded. 0 is not at all.
    pub fn divisions(&self, size: u64) -> u64 {
        self.divisions[interval(size / MIB)]
    }

    pub fn round(&self, size: u64) -> u64 {
        let divisions = self.divisions(size);
        if divisions > 1 && size > MIN_BLOCK_BYTES.saturating_mul(divisions) {
            size.next_multiple_of((1 << size.ilog2()) / divisions)
        } else {
            size.max(1).next_multiple_of(MIN_BLOCK_BYTES)
        }
    }

    pub fn is_oversize(&self, size: u64) -> bool {
        self.max_split_size.is_some_and(|max| size >= max)
    }

    /// What a request of `rounded` bytes takes of a free block: all, if the rest is not split off.
    pub fn taken_of(&self, free: u64, rounded: u64) -> u64 {
        let splits = if rounded <= MAX_SMALL_BLOCK_BYTES || self.expandable_segments {
            free - rounded >= MIN_BLOCK_BYTES
        } else {
            !self.is_oversize(rounded) && free - rounded > MAX_SMALL_BLOCK_BYTES
        };
        if splits { rounded } else { free }
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let bytes = || Ok::<_, anyhow::Error>(number(key, value, 1..=u64::MAX)?.min(MAX_MIB) * MIB);
        let share = || {
            let share = value.parse().ok().filter(|it| (0.0..=1.0).contains(it));
            share.with_context(|| format!("{key} must be a number from 0 to 1, not `{value}`"))
        };
        let flag = || match value {
            "True" | "False" => Ok(value == "True"),
            _ => bail!("{key} must be True or False, not `{value}`"),
        };
        match key {
            "expandable_segments" => self.expandable_segments = flag()?,
            "max_split_size_mb" => self.max_split_size = Some(bytes()?),
            "max_non_split_rounding_mb" => self.max_non_split_rounding = Some(bytes()?),
            "large_segment_size_mb" => {
                self.large_segment_size = number(key, value, 11..=MAX_MIB)? * MIB
            }
            "garbage_collection_threshold" => {
                let share: f64 = share()?;
                ensure!(share > 0.0 && share < 1.0, "{key} must be above 0 and below 1");
                self.garbage_collection_threshold = Some(share);
            }
            "per_process_memory_fraction" => {
                self.memory_fraction = Some(share()?).filter(|&it| it < 1.0)
            }
            "roundup_power2_divisions" => self.divisions = parse_divisions(key, value)?,
            "backend" => ensure!(value == "native", "only backend:native can be replayed"),
            "throw_on_cudamalloc_oom" => ensure!(!flag()?, "{key}:True cannot be replayed"),
            _ => ensure!(
                OTHER_KEYS.contains(&key),
                "`{key}` is not a setting of PyTorch's allocator. Those that change its memory are \
                 expandable_segments, max_split_size_mb, max_non_split_rounding_mb, \
                 large_segment_size_mb, roundup_power2_divisions, garbage_collection_threshold and \
                 per_process_memory_fraction"
            ),
        }
        Ok(())
    }
}

fn interval(mebibytes: u64) -> usize {
    (mebibytes.max(1).ilog2() as usize).min(INTERVALS - 1)
}

fn number(key: &str, text: &str, range: RangeInclusive<u64>) -> Result<u64> {
    text.parse().ok().filter(|it| range.contains(it)).with_context(|| {
        format!("{key} needs a whole number of at least {}, not `{text}`", range.start())
    })
}

/// One value for all sizes, or a list such as `[256:1,512:2,>:4]`. An entry covers the interval
/// that starts at its size, and the first also covers those below.
fn parse_divisions(key: &str, value: &str) -> Result<[u64; INTERVALS]> {
    let power_of_two = |text| {
        let number = number(key, text, 0..=u64::MAX)?;
        ensure!(number == 0 || number.is_power_of_two(), "{key} needs powers of two, not {number}");
        Ok(number)
    };
    let Some(list) = value.strip_prefix('[') else { return Ok([power_of_two(value)?; INTERVALS]) };
    let usage = || format!("{key} needs a list such as [256:1,512:2,>:4], not `{value}`");
    let (mut divisions, mut last) = ([0; INTERVALS], None);
    for entry in list.strip_suffix(']').with_context(usage)?.split(',') {
        let (size, count) = entry.split_once(':').with_context(usage)?;
        let count = power_of_two(count)?;
        if size == ">" {
            divisions[last.unwrap_or(0) + 1..].fill(count);
            continue;
        }
        let index = interval(power_of_two(size)?);
        divisions[if last.is_none() { 0 } else { index }..=index].fill(count);
        last = Some(index);
    }
    Ok(divisions)
}
