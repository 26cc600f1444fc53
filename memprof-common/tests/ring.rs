//! The preloaded library's ring, with its writers and its reader in one process.

#![expect(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use memprof_common::preload::{Config, Ebpf, Entry, Reader, Ring};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

type Record = [u64; 16 << 10];

#[derive(Clone, Copy)]
#[repr(C, align(4096))]
struct Page([u64; 512]);

/// The smallest ring, over memory that is never freed.
fn ring() -> Ring {
    ring_of(0)
}

fn ring_of(bytes: usize) -> Ring {
    let length = Ring::mapping_bytes(bytes);
    let pages = vec![Page([0; 512]); length / size_of::<Page>()].leak();
    // SAFETY: the pages are zeros, and are leaked.
    unsafe { Ring::new(NonNull::from(pages).cast(), length) }.unwrap()
}

/// A record of `words` words, each of which is `value`.
fn reserve(ring: &Ring, words: usize, value: u64) -> Option<Entry> {
    let entry = ring.reserve::<Record>(8 * words)?;
    // SAFETY: the entry has that many words.
    let reserved = unsafe { std::slice::from_raw_parts_mut(entry.start().cast::<u64>(), words) };
    assert!(reserved.iter().all(|&word| word == 0));
    reserved.fill(value);
    Some(entry)
}

/// The next record's length and value.
fn read(reader: &mut Reader) -> Option<(usize, u64)> {
    let words: Vec<_> = reader.peek()?.words.iter().map(|word| word.load(Relaxed)).collect();
    reader.advance(words.len());
    assert!(words.iter().all(|&word| word == words[0]));
    Some((words.len(), words[0]))
}

fn seeded() -> ProptestConfig {
    let default = ProptestConfig::default();
    let rng_seed =
        if default.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { default.rng_seed };
    ProptestConfig { cases: 24, rng_seed, failure_persistence: None, ..default }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn records_come_out_in_order_and_are_refused_only_when_a_chunk_is_unread(
        steps in prop::collection::vec((1..16_000_usize, 0..3_u8), 0..300),
    ) {
        let ring = ring();
        let (mut reader, mut unread) = (Reader::new(ring), VecDeque::new());
        for (value, (words, reads)) in (1..).zip(steps) {
            match reserve(&ring, words, value) {
                Some(entry) => {
                    entry.submit();
                    unread.push_back((words, value));
                }
                None => prop_assert!(unread.iter().map(|it| 8 * it.0).sum::<usize>() > 256 << 10),
            }
            for _ in 0..reads {
                prop_assert_eq!(read(&mut reader), unread.pop_front());
            }
        }
    }

    #[test]
    fn a_reader_stays_inside_a_ring_of_garbage(
        garbage in prop::collection::vec((0..64_usize, any::<u64>(), 0..64_u32), 0..200),
    ) {
        let ring = ring();
        let (mut reader, (start, length)) = (Reader::new(ring), ring.mapping());
        let records = length - ring.capacity();
        for (index, word, shift) in garbage {
            // SAFETY: the word is in the ring.
            unsafe { start.add(records + 8 * index).cast().write(word & !(u64::from(u32::MAX) >> (shift / 2) << (shift / 2))) };
            if let Some(record) = reader.peek() {
                let end = record.words.as_ptr_range().end as usize;
                prop_assert!(end <= start.as_ptr() as usize + length);
                let words = record.words.len();
                reader.advance(words);
            } else {
                reader.skip_unfinished();
            }
        }
    }

    #[test]
    fn a_config_survives_its_text_and_a_cut_one_is_refused(
        numbers in any::<(u64, u64, u32, u32, u32)>(),
        ebpf in prop::sample::select(&[Ebpf::Nothing, Ebpf::TheRest, Ebpf::Everything][..]),
        (traces_tensors, holds) in any::<(bool, bool)>(),
    ) {
        let (socket, token, reader, root, ring_bytes) = numbers;
        let config = Config { socket, token, reader, root, ring_bytes, ebpf, traces_tensors, holds };
        let text = config.to_string();
        prop_assert_eq!(text.parse(), Ok(config));
        prop_assert!((0..text.len()).all(|end| text[..end].parse::<Config>().is_err()));
    }
}

#[test]
fn each_threads_records_arrive_whole_and_in_its_order() {
    const COUNT: u64 = 50_000;
    let ring = ring();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for index in 0..COUNT {
                    let write = || reserve(&ring, 1 + index as usize % 40, thread << 32 | index);
                    let retries =
                        std::iter::repeat_with(|| write().ok_or_else(std::thread::yield_now));
                    retries.flatten().next().unwrap().submit();
                }
            });
        }
        let (mut reader, mut next) = (Reader::new(ring), [0; 4]);
        while next != [COUNT; 4] {
            let Some((words, value)) = read(&mut reader) else {
                std::thread::yield_now();
                continue;
            };
            let index = &mut next[(value >> 32) as usize];
            assert_eq!((words, value as u32), (1 + *index as usize % 40, *index as u32));
            *index += 1;
        }
        assert!(reader.is_at_end());
    });
}

fn die_before_the_header(ring: &Ring) {
    // SAFETY: this is the entry's header, as it was just after the record was reserved.
    unsafe { reserve(ring, 5, 0).unwrap().start().cast::<u64>().sub(1).write(0) };
}

/// What the collector reads of dead writers, and whether it gets to the end.
fn drain(ring: Ring) -> (Vec<u64>, bool) {
    let (mut reader, mut values) = (Reader::new(ring), Vec::new());
    loop {
        values.extend(std::iter::from_fn(|| read(&mut reader)).map(|(_, value)| value));
        if reader.is_at_end() || !reader.skip_unfinished() {
            return (values, reader.is_at_end());
        }
    }
}

#[test]
fn a_death_before_the_last_header_is_no_loss() {
    let ring = ring();
    reserve(&ring, 2, 1).unwrap().submit();
    die_before_the_header(&ring);
    assert_eq!(drain(ring), (vec![1], true));
}

#[test]
fn a_death_before_a_link_is_a_loss_only_if_the_next_chunk_is_unknown() {
    // Four of these fill a chunk.
    const WORDS: usize = 16_000;
    for (records, readable) in [(6, 6), (9, 4)] {
        let ring = ring_of(4 << 20);
        let entries: Vec<_> = (1..=records).map(|it| reserve(&ring, WORDS, it).unwrap()).collect();
        // SAFETY: the first chunk's link follows its last record.
        unsafe { entries[3].start().cast::<u64>().add(WORDS).write(0) };
        entries.into_iter().for_each(Entry::submit);
        assert_eq!(drain(ring), ((1..=readable).collect(), readable == records));
    }
}

#[test]
fn a_record_whose_writer_died_hides_no_later_one() {
    let ring = ring();
    let _unfinished = reserve(&ring, 3, 1);
    die_before_the_header(&ring);
    reserve(&ring, 2, 3).unwrap().submit();

    let mut reader = Reader::new(ring);
    for _ in 0..2 {
        assert_eq!(read(&mut reader), None);
        assert!(reader.skip_unfinished());
    }
    assert_eq!((read(&mut reader), reader.is_at_end()), (Some((2, 3)), true));
}

#[test]
fn a_ring_that_is_kept_empty_touches_only_two_chunks() {
    let ring = ring_of(32 << 20);
    let mut reader = Reader::new(ring);
    for _ in 0..1000 {
        let entry = reserve(&ring, 4000, 1).unwrap();
        assert!(
            (entry.start() as usize) < ring.mapping().0.as_ptr() as usize + Ring::mapping_bytes(0)
        );
        entry.submit();
        assert!(read(&mut reader).is_some());
    }
}
