//! Finds `DeviceStats` near the start of a device's allocator.
//!
//! It opens with nine arrays, each of three stats (all, small, large), each of four words. Some
//! versions put another field between two of the arrays.

use crate::model::{Counts, PeakStat};

/// How much of the allocator holds its stats, wherever they are.
pub const WORDS: usize = LATEST_START + ARRAYS * ARRAY + LONGEST_GAP + 2;

const LATEST_START: usize = 32;
const ARRAYS: usize = 9;
const ARRAY: usize = 12;
/// Less than an array, which would make the arrays' places ambiguous.
const LONGEST_GAP: usize = ARRAY - 1;
pub const GRANULE: u64 = 512;
const SEGMENT_GRANULE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub allocated: PeakStat,
    pub reserved: PeakStat,
    pub counts: Counts,
    pub blocks: u64,
    pub segments: u64,
    pub active_bytes: u64,
    pub small_reserved_bytes: u64,
    /// Reserved bytes: now, ever taken and ever released. It changes whenever the segments do.
    pub segments_version: [u64; 3],
}

/// `None` unless some layout fits, and all that fit say the same.
///
/// Stats in which nothing has been freed look, one word earlier, like those in which everything
/// has. Only then is `has_blocks` asked.
pub fn parse(words: &[u64], has_blocks: impl FnOnce() -> bool) -> Option<Stats> {
    let gaps = (1..ARRAYS).flat_map(|before| (1..=LONGEST_GAP).map(move |gap| (before, gap)));
    let gaps = [(0, 0)].into_iter().chain(gaps);
    let readings: Vec<_> = (0..=LATEST_START)
        .filter(|&start| array(words, start).is_some())
        .flat_map(|start| gaps.clone().filter_map(move |gap| parse_as(words, start, gap)))
        .collect();
    let looks_emptied = |stats: &Stats| stats.reserved.current == 0 && stats.reserved.peak > 0;
    if !readings.iter().any(looks_emptied) {
        return agreed(readings.into_iter());
    }
    let has_blocks = has_blocks();
    agreed(readings.into_iter().filter(|stats| (stats.reserved.current > 0) == has_blocks))
}

fn agreed(mut readings: impl Iterator<Item = Stats>) -> Option<Stats> {
    let first = readings.next()?;
    readings.try_fold(first, |mut agreed, mut other| {
        // While all else is zero, nothing shows which word these two are.
        let failures = |stats: &Stats| (stats.counts.out_of_memory, stats.counts.retries);
        if failures(&agreed) != failures(&other) {
            for stats in [&mut agreed, &mut other] {
                (stats.counts.out_of_memory, stats.counts.retries) = (None, None);
            }
        }
        (agreed == other).then_some(agreed)
    })
}

fn parse_as(words: &[u64], start: usize, (before, gap): (usize, usize)) -> Option<Stats> {
    let place = |index: usize| start + index * ARRAY + if index >= before { gap } else { 0 };
    let mut arrays = [&[0; ARRAY]; ARRAYS];
    for (index, slot) in arrays.iter_mut().enumerate() {
        *slot = array(words, place(index))?;
    }
    let [blocks, segments, active_blocks, _, allocated, reserved, active, _, requested] = arrays;
    let holds_for = |field: usize| {
        let go_together =
            |count: u64, bytes: u64| (count == 0) == (bytes == 0) && count <= bytes / GRANULE;
        go_together(blocks[field], allocated[field])
            && go_together(active_blocks[field], active[field])
            && (requested[field] == 0) == (active[field] == 0)
            && [allocated[field], active[field], reserved[field]].is_sorted()
            && requested[field] <= active[field]
            && allocated[field].is_multiple_of(GRANULE)
            && reserved[field].is_multiple_of(SEGMENT_GRANULE)
            && segments[field] <= reserved[field] / SEGMENT_GRANULE
    };
    let &[retries, out_of_memory] = words.get(place(ARRAYS)..)?.first_chunk()?;
    (holds_for(0) && holds_for(1) && retries.max(out_of_memory) < 1 << 32).then_some(Stats {
        allocated: PeakStat { current: allocated[0], peak: allocated[1] },
        reserved: PeakStat { current: reserved[0], peak: reserved[1] },
        counts: Counts {
            allocations: blocks[2],
            frees: Some(blocks[3]),
            out_of_memory: Some(out_of_memory),
            retries: Some(retries),
        },
        blocks: blocks[0],
        segments: segments[0],
        active_bytes: active[0],
        small_reserved_bytes: reserved[4],
        segments_version: [reserved[0], reserved[2], reserved[3]],
    })
}

/// A stat is current, peak, allocated and freed. The job can reset all but the first.
fn array(words: &[u64], start: usize) -> Option<&[u64; ARRAY]> {
    let array: &[u64; ARRAY] = words.get(start..)?.first_chunk()?;
    let parts = |field: usize| array[4 + field].checked_add(array[8 + field]);
    let adds_up = [0, 2, 3].into_iter().all(|field| parts(field) == Some(array[field]));
    let peaks_fit = array.chunks(4).all(|stat| stat[0] <= stat[1] && stat[1] <= array[1]);
    (adds_up && peaks_fit && parts(1) >= Some(array[1]) && array[1] < 1 << 56).then_some(array)
}
