use proptest::prelude::*;

use crate::analysis::whatif::allocator::{
    CachingAllocator, Placement, SegmentOrder, Shortfall, Slot,
};
use crate::testing::{GIB, MIB};

fn allocator(conf: &str, room: u64) -> CachingAllocator {
    CachingAllocator::new(conf.parse().unwrap(), SegmentOrder::Oldest, 8 * GIB, room * MIB)
}

fn request(size: u64) -> Placement {
    Placement { size, stream: 0, address: 0 }
}

fn take(allocator: &mut CachingAllocator, mebibytes: u64) -> Slot {
    allocator.allocate(request(mebibytes * MIB)).unwrap()
}

fn cache(allocator: &mut CachingAllocator, mebibytes: &[u64]) {
    let slots: Vec<_> = mebibytes.iter().map(|&it| take(allocator, it)).collect();
    slots.into_iter().for_each(|it| allocator.free(it));
}

#[test]
fn a_first_request_gets_a_block_and_a_segment_by_its_size() {
    for (conf, size, block, segment) in [
        ("", 1, 512, 2 * MIB),
        ("", MIB, MIB, 2 * MIB),
        ("", MIB + 1, MIB + 512, 20 * MIB),
        ("", 10 * MIB, 10 * MIB, 10 * MIB),
        // A tail of at most 1 MiB is not split off.
        ("", 11 * MIB, 12 * MIB, 12 * MIB),
        ("expandable_segments:True", 21 * MIB, 21 * MIB, 40 * MIB),
        ("roundup_power2_divisions:4", 65 * MIB, 80 * MIB, 80 * MIB),
        ("large_segment_size_mb:32", 2 * MIB, 2 * MIB, 32 * MIB),
    ] {
        let mut allocator = allocator(conf, 1000);
        allocator.allocate(request(size)).unwrap();
        assert_eq!((allocator.allocated, allocator.reserved), (block, segment), "{conf} {size}");
    }
}

#[test]
fn streams_share_no_block() {
    let mut allocator = allocator("", 1000);
    cache(&mut allocator, &[100]);
    allocator.allocate(Placement { stream: 1, ..request(100 * MIB) }).unwrap();
    assert_eq!(allocator.reserved, 200 * MIB);
}

#[test]
fn a_tie_goes_to_the_oldest_segment_or_the_lowest_address() {
    for (order, kept) in [(SegmentOrder::Oldest, 40), (SegmentOrder::LowestAddress, 60)] {
        let mut allocator = CachingAllocator::new(<_>::default(), order, GIB, GIB);
        for (size, address) in [(40 * MIB, 2 * GIB), (60 * MIB, GIB)] {
            let whole = allocator.allocate(Placement { address, ..request(size) }).unwrap();
            allocator.free(whole);
        }
        // Each segment is left with a free tail of 20 MiB.
        let heads = [take(&mut allocator, 20), take(&mut allocator, 40)];
        take(&mut allocator, 20);
        heads.into_iter().for_each(|it| allocator.free(it));
        allocator.empty_cache();
        assert_eq!(allocator.reserved, kept * MIB);
    }
}

#[test]
fn a_retry_releases_free_segments_but_not_one_that_a_block_pins() {
    let mut allocator = allocator("", 300);
    cache(&mut allocator, &[100, 100]);
    take(&mut allocator, 20);
    assert_eq!(allocator.allocate(request(220 * MIB)), Err(Shortfall(20 * MIB)));
    assert_eq!((allocator.reserved, allocator.retries), (100 * MIB, 1));
}

#[test]
fn max_split_size_keeps_large_blocks_whole_and_releases_them_without_a_retry() {
    let mut allocator = allocator("max_split_size_mb:64", 220);
    cache(&mut allocator, &[100, 100]);
    take(&mut allocator, 30);
    assert_eq!((allocator.reserved, allocator.retries), (130 * MIB, 0));
    take(&mut allocator, 90);
    assert_eq!(allocator.allocated, 130 * MIB);
}

#[test]
fn an_expandable_segment_maps_only_the_missing_pages_and_unmaps_whole_ones() {
    let mut allocator = allocator("expandable_segments:True", 1000);
    cache(&mut allocator, &[100]);
    let first = take(&mut allocator, 130);
    assert_eq!(allocator.reserved, 140 * MIB);
    take(&mut allocator, 5);
    allocator.free(first);
    allocator.empty_cache();
    assert_eq!(allocator.reserved, 20 * MIB);
}

#[test]
fn garbage_is_collected_only_under_a_memory_fraction() {
    let reserved = |conf| {
        let mut allocator = allocator(conf, 8192);
        cache(&mut allocator, &[1000, 1100]);
        take(&mut allocator, 1200);
        allocator.reserved / MIB
    };
    assert_eq!(reserved("garbage_collection_threshold:0.1"), 3300);
    assert_eq!(reserved("garbage_collection_threshold:0.1,per_process_memory_fraction:0.9"), 1200);
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn the_totals_add_up_and_everything_can_be_given_back(
        conf in prop::sample::select(&[
            "",
            "expandable_segments:True",
            "expandable_segments:True,max_split_size_mb:24",
            "max_split_size_mb:24,roundup_power2_divisions:2",
            "garbage_collection_threshold:0.5,per_process_memory_fraction:0.05",
        ][..]),
        steps in prop::collection::vec((0..28_u32, 1..1000_u64, 0..3_u16, any::<Option<prop::sample::Index>>()), 1..300),
    ) {
        let (mut allocator, mut live) = (allocator(conf, 600), Vec::new());
        for (bits, fraction, stream, freed) in steps {
            let size = 1 + (fraction << bits) / 1000;
            if let Ok(slot) = allocator.allocate(Placement { stream, ..request(size) }) {
                prop_assert!(allocator.size_of(slot) >= size);
                live.push(slot);
            }
            if let Some(index) = freed.filter(|_| !live.is_empty()) {
                allocator.free(live.swap_remove(index.index(live.len())));
            }
            let sum: u64 = live.iter().map(|&it| allocator.size_of(it)).sum();
            prop_assert!(sum == allocator.allocated && sum <= allocator.reserved);
            prop_assert!(allocator.reserved <= 600 * MIB);
        }
        live.into_iter().for_each(|it| allocator.free(it));
        allocator.empty_cache();
        prop_assert_eq!((allocator.allocated, allocator.reserved), (0, 0));
    }
}
