//! A job's memory behind a page cache of fixed size, with a deadline.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use crate::allocator::{MemoryReader, is_pointer};

const PAGE_BYTES: u64 = 4096;
const PAGE_WORDS: usize = 512;
/// The cache has 2 to this power of pages: 2 MiB. One of 64 MiB saves only a tenth of the time.
const SLOT_BITS: u32 = 9;
/// Where calls are costly, as in gVisor, it has 64 MiB, and a miss reads a run of pages.
const COSTLY_SLOT_BITS: u32 = 14;
const COSTLY_RUN_PAGES: u64 = 16;
/// The clock is read once in this many words.
const WORDS_PER_CLOCK_READ: u32 = 1 << 12;
const MAX_NAME_BYTES: u64 = 128;

/// Unmapped memory reads as zeros. So does all memory after the deadline, which ends every loop.
pub struct Pages<'a> {
    source: &'a dyn MemoryReader,
    /// Each slot's page number, and its words.
    cache: RefCell<(Vec<u64>, Vec<u64>)>,
    slot_bits: u32,
    run_pages: u64,
    deadline: Cell<Instant>,
    until_clock_read: Cell<u32>,
    is_late: Cell<bool>,
}

impl<'a> Pages<'a> {
    pub fn new(source: &'a dyn MemoryReader, deadline: Instant) -> Self {
        let (slot_bits, run_pages) = match source.has_costly_calls() {
            true => (COSTLY_SLOT_BITS, COSTLY_RUN_PAGES),
            false => (SLOT_BITS, 1),
        };
        let cache = (vec![0; 1 << slot_bits], vec![0; PAGE_WORDS << slot_bits]).into();
        let (until_clock_read, is_late) = Default::default();
        Self {
            source,
            cache,
            slot_bits,
            run_pages,
            deadline: deadline.into(),
            until_clock_read,
            is_late,
        }
    }

    /// Forgets what has been read, and sets a new deadline.
    pub fn restart(&self, deadline: Instant) {
        self.cache.borrow_mut().0.fill(0);
        self.deadline.set(deadline);
        self.is_late.set(false);
    }

    /// Makes the next read of the page at `address` a fresh one.
    pub fn forget(&self, address: u64) {
        self.cache.borrow_mut().0[self.slot(address / PAGE_BYTES)] = 0;
    }

    pub fn is_late(&self) -> bool {
        self.is_late.get()
    }

    /// The word at `offset` in the structure at `base`.
    pub fn word(&self, base: u64, offset: u64) -> u64 {
        let address = base.wrapping_add(offset);
        if !is_pointer(address) || !self.has_time(1) {
            return 0;
        }
        let (page, slot) = (address / PAGE_BYTES, self.slot(address / PAGE_BYTES));
        if self.run_pages > 1 && self.cache.borrow().0[slot] != page {
            self.read_run(page);
        }
        let (numbers, words) = &mut *self.cache.borrow_mut();
        let words = &mut words[slot * PAGE_WORDS..][..PAGE_WORDS];
        if std::mem::replace(&mut numbers[slot], page) != page {
            self.source.fill(page * PAGE_BYTES, words);
        }
        words[(address % PAGE_BYTES / 8) as usize]
    }

    pub fn byte(&self, base: u64, offset: u64) -> u8 {
        let address = base.wrapping_add(offset);
        (self.word(address & !7, 0) >> (address % 8 * 8)) as u8
    }

    pub fn words(&self, address: u64, count: u64) -> Vec<u64> {
        (0..count).map(|index| self.word(address, index * 8)).collect()
    }

    /// Reads past the cache. The spans are read in order, and close together in time.
    pub fn fresh(&self, spans: &[(u64, usize)]) -> Vec<u64> {
        if self.has_time(PAGE_WORDS as u32) {
            self.source.gather(spans)
        } else {
            vec![0; spans.iter().map(|&(_, count)| count).sum()]
        }
    }

    /// The start of a C string.
    pub fn name(&self, address: u64) -> String {
        let bytes = (0..MAX_NAME_BYTES).map(|index| self.byte(address, index));
        String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>()).into()
    }

    /// Reads the pages around `page`. A read ends at a hole, so a page of zeros may be unread.
    fn read_run(&self, page: u64) {
        let (numbers, words) = &mut *self.cache.borrow_mut();
        let first = page - page % self.run_pages;
        let run = self.source.words(first * PAGE_BYTES, PAGE_WORDS * self.run_pages as usize);
        for (page, read) in (first..).zip(run.chunks(PAGE_WORDS)) {
            let slot = self.slot(page);
            if numbers[slot] != page && read.iter().any(|&word| word != 0) {
                numbers[slot] = page;
                words[slot * PAGE_WORDS..][..PAGE_WORDS].copy_from_slice(read);
            }
        }
    }

    fn slot(&self, page: u64) -> usize {
        (page.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - self.slot_bits)) as usize
    }

    fn has_time(&self, cost: u32) -> bool {
        let left = self.until_clock_read.get().checked_sub(cost).unwrap_or_else(|| {
            self.is_late.set(Instant::now() >= self.deadline.get());
            WORDS_PER_CLOCK_READ
        });
        self.until_clock_read.set(left);
        !self.is_late()
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat;
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    fn is_mapped(address: u64) -> bool {
        address < 2 << 20 || !(address / PAGE_BYTES).is_multiple_of(7)
    }

    /// Memory with holes, in which each word holds its own address.
    struct Addresses {
        is_costly: bool,
        calls: Cell<u64>,
    }

    impl MemoryReader for Addresses {
        fn gather(&self, spans: &[(u64, usize)]) -> Vec<u64> {
            self.calls.set(self.calls.get() + 1);
            let read = |&(start, count): &(u64, usize)| {
                (start..).step_by(8).take_while(|&it| is_mapped(it)).chain(repeat(0)).take(count)
            };
            spans.iter().flat_map(read).collect()
        }

        fn has_costly_calls(&self) -> bool {
            self.is_costly
        }
    }

    fn calls_to_read(is_costly: bool, addresses: impl IntoIterator<Item = u64>) -> u64 {
        let memory = Addresses { is_costly, calls: Cell::new(0) };
        let pages = Pages::new(&memory, Instant::now() + Duration::from_secs(3600));
        for address in addresses {
            assert_eq!(pages.word(address, 0), if is_mapped(address) { address } else { 0 });
        }
        memory.calls.get()
    }

    #[test]
    fn costly_calls_read_a_run_of_pages_each() {
        let addresses = (1 << 20..2 << 20).step_by(PAGE_BYTES as usize);
        assert_eq!([false, true].map(|it| calls_to_read(it, addresses.clone())), [256, 16]);
    }

    proptest! {
        #![proptest_config(crate::seeded(16))]

        #[test]
        fn the_cache_gives_what_the_memory_has(
            is_costly: bool,
            words in prop::collection::vec(512..1_u64 << 24, 300),
        ) {
            calls_to_read(is_costly, words.iter().chain(&words).map(|word| word * 8));
        }
    }
}
