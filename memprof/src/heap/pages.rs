//! A job's memory behind a page cache of fixed size, with a deadline.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use crate::allocator::{MemoryReader, is_pointer};

const PAGE_BYTES: u64 = 4096;
const PAGE_WORDS: usize = 512;
/// The cache has 2 to this power of pages: 2 MiB. One of 64 MiB saves only a tenth of the time.
const SLOT_BITS: u32 = 9;
/// The clock is read once in this many words.
const WORDS_PER_CLOCK_READ: u32 = 1 << 12;
const MAX_NAME_BYTES: u64 = 128;

/// Unmapped memory reads as zeros. So does all memory after the deadline, which ends every loop.
pub struct Pages<'a> {
    source: &'a dyn MemoryReader,
    /// Each slot's page number, and its words.
    cache: RefCell<(Vec<u64>, Vec<u64>)>,
    deadline: Cell<Instant>,
    until_clock_read: Cell<u32>,
    is_late: Cell<bool>,
}

impl<'a> Pages<'a> {
    pub fn new(source: &'a dyn MemoryReader, deadline: Instant) -> Self {
        let cache = (vec![0; 1 << SLOT_BITS], vec![0; PAGE_WORDS << SLOT_BITS]).into();
        let (until_clock_read, is_late) = Default::default();
        Self { source, cache, deadline: deadline.into(), until_clock_read, is_late }
    }

    /// Forgets what has been read, and sets a new deadline.
    pub fn restart(&self, deadline: Instant) {
        self.cache.borrow_mut().0.fill(0);
        self.deadline.set(deadline);
        self.is_late.set(false);
    }

    /// Makes the next read of the page at `address` a fresh one.
    pub fn forget(&self, address: u64) {
        self.cache.borrow_mut().0[locate(address).1] = 0;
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
        let (page, slot) = locate(address);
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

    fn has_time(&self, cost: u32) -> bool {
        let left = self.until_clock_read.get().checked_sub(cost).unwrap_or_else(|| {
            self.is_late.set(Instant::now() >= self.deadline.get());
            WORDS_PER_CLOCK_READ
        });
        self.until_clock_read.set(left);
        !self.is_late()
    }
}

/// An address's page number, and its slot in the cache.
fn locate(address: u64) -> (u64, usize) {
    let page = address / PAGE_BYTES;
    (page, (page.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize)
}
