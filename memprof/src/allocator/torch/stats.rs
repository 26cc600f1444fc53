//! Finds `DeviceStats` near the start of a `DeviceCachingAllocator`.
//!
//! In PyTorch 2.16, `DeviceStats` is in `c10/core/CachingDeviceAllocator.h`, and `Stat` and `StatType`
//! in `c10/core/Allocator.h`. It opens with nine `StatArray`s, then `num_alloc_retries` and `num_ooms`.
//! Some versions put another field between two arrays, as 2.16 does `reserved_bytes_by_private_pools`.

use crate::model::{Counts, PeakStat};

/// How many words of the allocator hold its stats, in any layout.
pub const WORDS: usize = MAX_START_INDEX + ARRAYS * ARRAY_WORDS + MAX_GAP_WORDS + COUNTER_WORDS;

/// The last word at which `DeviceStats` may start.
const MAX_START_INDEX: usize = 32;
/// The `StatArray`s from `DeviceStats.allocation` to `.requested_bytes`.
const ARRAYS: usize = 9;
/// `DeviceStats.num_alloc_retries` and `.num_ooms`.
const COUNTER_WORDS: usize = 2;
/// A gap is shorter than an array, or the arrays' positions would be ambiguous.
const MAX_GAP_WORDS: usize = ARRAY_WORDS - 1;

// The words of `Stat`.
const CURRENT: usize = 0;
const PEAK: usize = 1;
const ALLOCATED: usize = 2;
const FREED: usize = 3;
const STAT_WORDS: usize = 4;

// Where each `StatType`'s `Stat` starts in a `StatArray`. `AGGREGATE` is first.
const SMALL_POOL: usize = STAT_WORDS;
const LARGE_POOL: usize = 2 * STAT_WORDS;
const ARRAY_WORDS: usize = 3 * STAT_WORDS;

/// `kMinBlockSize` (`c10/core/AllocatorConfig.h`), of which every block's size is a multiple.
pub const MIN_BLOCK_BYTES: u64 = 512;
/// Every segment's size is a multiple of this. `kSmallBuffer` and `kRoundLarge` there are twice it.
const SEGMENT_GRANULARITY_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub allocated: PeakStat,
    pub reserved: PeakStat,
    pub counts: Counts,
    pub blocks: u64,
    pub segments: u64,
    pub active_bytes: u64,
    pub small_reserved_bytes: u64,
    /// `reserved_bytes.current`, `.allocated` and `.freed`, which change whenever the segments do.
    pub segments_version: [u64; 3],
}

/// `None` unless some layout fits, and all that fit agree.
///
/// Stats in which nothing has been freed look, one word earlier, like those in which everything
/// has. Only then is `has_blocks` called.
pub fn parse(words: &[u64], has_blocks: impl FnOnce() -> bool) -> Option<Stats> {
    let gaps = (1..ARRAYS).flat_map(|before| (1..=MAX_GAP_WORDS).map(move |gap| (before, gap)));
    let gaps = [(0, 0)].into_iter().chain(gaps);
    let candidates: Vec<_> = (0..=MAX_START_INDEX)
        .filter(|&start| array(words, start).is_some())
        .flat_map(|start| gaps.clone().filter_map(move |gap| parse_as(words, start, gap)))
        .collect();
    let looks_emptied = |stats: &Stats| stats.reserved.current == 0 && stats.reserved.peak > 0;
    if !candidates.iter().any(looks_emptied) {
        return agreed(candidates.into_iter());
    }
    let has_blocks = has_blocks();
    agreed(candidates.into_iter().filter(|stats| (stats.reserved.current > 0) == has_blocks))
}

fn agreed(mut candidates: impl Iterator<Item = Stats>) -> Option<Stats> {
    let first = candidates.next()?;
    candidates.try_fold(first, |mut agreed, mut other| {
        // While all else is zero, nothing shows which words these two counters are.
        let oom_counters = |stats: &Stats| (stats.counts.out_of_memory, stats.counts.retries);
        if oom_counters(&agreed) != oom_counters(&other) {
            for stats in [&mut agreed, &mut other] {
                (stats.counts.out_of_memory, stats.counts.retries) = (None, None);
            }
        }
        (agreed == other).then_some(agreed)
    })
}

fn parse_as(words: &[u64], start: usize, (before, gap): (usize, usize)) -> Option<Stats> {
    let position =
        |index: usize| start + index * ARRAY_WORDS + if index >= before { gap } else { 0 };
    let mut arrays = [&[0; ARRAY_WORDS]; ARRAYS];
    for (index, slot) in arrays.iter_mut().enumerate() {
        *slot = array(words, position(index))?;
    }
    // `allocation`, `segment`, `active`, `inactive_split`, then each of the `*_bytes`.
    let [blocks, segments, active_blocks, _, allocated, reserved, active, _, requested] = arrays;
    let holds_for = |field: usize| {
        let are_consistent = |count: u64, bytes: u64| {
            (count == 0) == (bytes == 0) && count <= bytes / MIN_BLOCK_BYTES
        };
        are_consistent(blocks[field], allocated[field])
            && are_consistent(active_blocks[field], active[field])
            && (requested[field] == 0) == (active[field] == 0)
            && [allocated[field], active[field], reserved[field]].is_sorted()
            && requested[field] <= active[field]
            && allocated[field].is_multiple_of(MIN_BLOCK_BYTES)
            && reserved[field].is_multiple_of(SEGMENT_GRANULARITY_BYTES)
            && segments[field] <= reserved[field] / SEGMENT_GRANULARITY_BYTES
    };
    let &[retries, out_of_memory] = words.get(position(ARRAYS)..)?.first_chunk()?;
    (holds_for(CURRENT) && holds_for(PEAK) && retries.max(out_of_memory) < 1 << 32).then_some(
        Stats {
            allocated: PeakStat { current: allocated[CURRENT], peak: allocated[PEAK] },
            reserved: PeakStat { current: reserved[CURRENT], peak: reserved[PEAK] },
            counts: Counts {
                allocations: blocks[ALLOCATED],
                frees: Some(blocks[FREED]),
                out_of_memory: Some(out_of_memory),
                retries: Some(retries),
            },
            blocks: blocks[CURRENT],
            segments: segments[CURRENT],
            active_bytes: active[CURRENT],
            small_reserved_bytes: reserved[SMALL_POOL + CURRENT],
            segments_version: [reserved[CURRENT], reserved[ALLOCATED], reserved[FREED]],
        },
    )
}

/// The `StatArray` at `start`, if it is consistent. The job can reset all but each stat's `current`.
fn array(words: &[u64], start: usize) -> Option<&[u64; ARRAY_WORDS]> {
    let array: &[u64; ARRAY_WORDS] = words.get(start..)?.first_chunk()?;
    let parts = |field: usize| array[SMALL_POOL + field].checked_add(array[LARGE_POOL + field]);
    let adds_up =
        [CURRENT, ALLOCATED, FREED].into_iter().all(|field| parts(field) == Some(array[field]));
    let peaks_fit = array
        .chunks(STAT_WORDS)
        .all(|stat| stat[CURRENT] <= stat[PEAK] && stat[PEAK] <= array[PEAK]);
    (adds_up && peaks_fit && parts(PEAK) >= Some(array[PEAK]) && array[PEAK] < 1 << 56)
        .then_some(array)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Five words of mutex, then stats with `gap` words where 2.16 has a hash map. The small pool
    /// has one block of 1,024 bytes. The large pool has one of 4 MiB, and has freed one of 8 MiB.
    fn allocator(gap: usize) -> Vec<u64> {
        let array = |small: u64, large: [u64; 4]| {
            let small = [small, small, small, 0];
            [std::array::from_fn(|field| small[field] + large[field]), small, large].concat()
        };
        let blocks = array(1, [1, 2, 2, 1]);
        let bytes = array(1024, [4 * MIB, 12 * MIB, 12 * MIB, 8 * MIB]);
        let mut words = [
            &[7; 5][..],
            &blocks,
            &array(1, [1, 1, 1, 0]),
            &blocks,
            &array(0, [0; 4]),
            &bytes,
            &array(2 * MIB, [20 * MIB, 20 * MIB, 20 * MIB, 0]),
            &vec![0x5000; gap],
            &bytes,
            &array(0, [0; 4]),
            &bytes,
            &[6, 5],
        ]
        .concat();
        words.resize(WORDS, 0x5000);
        words
    }

    #[test]
    fn stats_are_the_same_with_and_without_an_inserted_field() {
        let expected = Stats {
            allocated: PeakStat { current: 4 * MIB + 1024, peak: 12 * MIB + 1024 },
            reserved: PeakStat { current: 22 * MIB, peak: 22 * MIB },
            counts: Counts {
                allocations: 3,
                frees: Some(1),
                out_of_memory: Some(5),
                retries: Some(6),
            },
            blocks: 2,
            segments: 2,
            active_bytes: 4 * MIB + 1024,
            small_reserved_bytes: 2 * MIB,
            segments_version: [22 * MIB, 22 * MIB, 0],
        };
        assert_eq!([0, 4].map(|gap| parse(&allocator(gap), || true)), [Some(expected); 2]);
    }

    #[test]
    fn stats_read_in_the_middle_of_an_update_are_rejected() {
        let mut words = allocator(0);
        // The aggregate `allocated_bytes.current` has moved, and the pool's own has not yet.
        words[5 + 4 * 12] += 512;
        assert_eq!(parse(&words, || true), None);
    }
}
