//! The reader on an allocator that is built here, in layouts that no wheel has, intact and corrupt.

use std::time::Instant;

use proptest::prelude::*;

use super::*;
use crate::allocator::{Totals, WORD};
use crate::fuzzing::Heap;
use crate::model::{Block, BlockState, BlockTable, Device, Segment};

const BASE: u64 = Heap::BASE;
const MIB: u64 = 1 << 20;

impl Heap {
    fn end(&self) -> u64 {
        BASE + self.0.len() as u64 * WORD
    }

    fn push(&mut self, words: impl IntoIterator<Item = u64>) -> u64 {
        let address = self.end();
        self.0.extend(words);
        address
    }
}

/// Words before the stats, between two of their arrays, and before a block's size.
type Padding = (usize, usize, usize);

fn hash_table(entries: u64, slots: usize, len: usize) -> [u64; 4] {
    [entries, slots as u64 - 1, u64::from(0.5_f32.to_bits()) << 32 | 1 << 8, len as u64]
}

/// Every block is in the hash set, and its pool's sets are empty. The symbol is at `BASE`.
fn build(table: &BlockTable, (before_stats, stats_gap, before_size): Padding, freed: u64) -> Heap {
    let mut heap = Heap(vec![BASE + 2 * WORD, 0, 0, 0, 0, 0, 0]);
    let allocator = heap.end();
    heap.0[3..].copy_from_slice(&[BASE + 6 * WORD, BASE + 7 * WORD, BASE + 7 * WORD, allocator]);

    let live = || table.blocks().filter(|(.., block)| block.state == BlockState::ActiveAllocated);
    let (count, bytes) = (live().count() as u64, table.bytes_in(BlockState::ActiveAllocated));
    let array = |value: u64| {
        [[value, value, value + freed, freed], [0; 4], [value, value, value + freed, freed]]
            .concat()
    };
    heap.push(vec![0; before_stats]);
    heap.push(
        [count, table.segments.len() as u64, count, 0, bytes, table.reserved()]
            .into_iter()
            .flat_map(array),
    );
    heap.push(vec![BASE; stats_gap]);
    heap.push([bytes, 0, count].into_iter().flat_map(array).chain([0, 0]));
    let pool = heap.end();
    for _ in 0..2 {
        let header = heap.end() + WORD;
        heap.push([0, 0, 0, header, header, 0]);
    }
    heap.push([0, 0]);
    let slots = table.blocks().count().next_power_of_two();
    let entries = heap.end() + 4 * WORD;
    heap.push(hash_table(entries, slots, table.blocks().count()));
    let first_entry = heap.0.len();
    heap.push([0xff, 0].repeat(slots));

    let block_size = (14 + before_size as u64) * WORD;
    for (index, (segment, address, block)) in table.blocks().enumerate() {
        let at = heap.push([0, segment.stream].into_iter().chain(hash_table(BASE, 1, 0)));
        heap.0[first_entry + 2 * index..][..2].copy_from_slice(&[0, at]);
        let flags = 1 << 8 | u64::from(block.state == BlockState::ActiveAllocated);
        let previous = if address == segment.address { 0 } else { at - block_size };
        let is_last = address + block.size == segment.address + segment.size();
        heap.push(vec![0; before_size]);
        heap.push([
            block.size,
            1,
            pool,
            address,
            flags,
            previous,
            if is_last { 0 } else { at + block_size },
            0,
        ]);
    }
    heap
}

fn tables() -> impl Strategy<Value = BlockTable> {
    let block = (1..9_u64, any::<bool>()).prop_map(|(size, is_live)| Block {
        size: size * MIB,
        requested: 1,
        state: if is_live { BlockState::ActiveAllocated } else { BlockState::Inactive },
    });
    prop::collection::vec(prop::collection::vec(block, 2..5), 1..6).prop_map(|all| {
        let segment = |(index, mut blocks): (u64, Vec<Block>)| {
            blocks[0].state = BlockState::ActiveAllocated;
            let address = (1 << 40) + index * 64 * MIB;
            Segment {
                address,
                stream: index % 2,
                is_small: false,
                private_pool: None,
                reservation: None,
                blocks,
            }
        };
        BlockTable { segments: (0..).zip(all).map(segment).collect() }
    })
}

fn read(heap: &Heap) -> Option<(Totals, BlockTable)> {
    CachingAllocator::find(heap, BASE).ok()?.table(heap, Device::Gpu(0), Instant::now())
}

fn shape(table: &BlockTable) -> Vec<(u64, BlockState)> {
    let mut blocks: Vec<_> = table.blocks().map(|(.., block)| (block.size, block.state)).collect();
    blocks.sort_by_key(|&(size, state)| (size, state as u8));
    blocks
}

proptest! {
    #![proptest_config(crate::seeded(150))]

    #[test]
    fn any_padding_is_read_exactly(table in tables(), padding in (0..20_usize, 0..8_usize, 0..6_usize), freed in 0..2_u64) {
        prop_assert_eq!(read(&build(&table, padding, freed)).map(|(_, table)| table), Some(table));
    }

    #[test]
    fn corrupt_memory_gives_the_right_blocks_or_none(
        table in tables(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), 0..4, any::<u64>()), 1..6),
    ) {
        let mut heap = build(&table, (5, 0, 0), 3);
        for (place, kind, noise) in damage {
            let pointer = BASE + noise % heap.0.len() as u64 * WORD;
            let word = place.get_mut(&mut heap.0);
            *word = [0, noise, pointer, *word ^ 1 << (noise % 64)][kind as usize];
        }
        if let Some((totals, found)) = read(&heap) {
            prop_assert_eq!(totals.allocated.current, table.bytes_in(BlockState::ActiveAllocated));
            prop_assert_eq!(shape(&found), shape(&table));
        }
    }

    #[test]
    fn noise_is_no_allocator(words in prop::collection::vec(prop_oneof![Just(0), (0..600_u64).prop_map(|n| BASE + n * WORD), any::<u64>()], 600)) {
        prop_assert!(CachingAllocator::find(&Heap(words), BASE).is_err());
    }
}
