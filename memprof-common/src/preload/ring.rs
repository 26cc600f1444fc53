//! The ring buffer that one process's threads write and the collector reads, with no lock.
//!
//! It is a chain of chunks. A writer always takes the lowest free one, so the job's resident memory
//! grows by the unread records and not by the ring's size. Each record follows a header word, which
//! is zero until the record is reserved. The reader zeroes a chunk before it frees it.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU64};

use super::control::Control;

/// More than the largest record.
const CHUNK_BYTES: usize = 512 << 10;
const MIN_CHUNKS: usize = 2;
const MAX_CHUNKS: usize = 8192;
const PREAMBLE_BYTES: usize = 16 << 10;
const WORD: usize = 8;
/// Records end by here, which leaves room for the link to the next chunk.
const CHUNK_END: usize = CHUNK_BYTES - WORD;

// A header has the record's length in its low half, and the size of its type in the high one.
/// The record is reserved, and still being written.
const BUSY: u64 = 1 << 63;
/// The low half is the next chunk.
const LINK: u64 = 1 << 62;

#[repr(C)]
struct Preamble {
    control: Control,
    /// The offset of the next record from the first chunk.
    cursor: CacheLine,
    /// Whether each chunk is in use. The first one starts so without a write, as its flag is inverted.
    in_use: [AtomicU8; MAX_CHUNKS],
}

#[repr(C, align(128))]
struct CacheLine(AtomicU64);

const _: () = assert!(size_of::<Preamble>() <= PREAMBLE_BYTES);

/// One side's view of the shared memory.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    start: NonNull<u8>,
    chunks: usize,
}

// SAFETY: the memory is meant to be shared, and atomics order every access.
unsafe impl Send for Ring {}
// SAFETY: likewise.
unsafe impl Sync for Ring {}

/// A reserved record, whose bytes are zeros.
pub struct Entry {
    header: NonNull<AtomicU64>,
    word: u64,
}

impl Ring {
    /// The size of the shared memory for a ring of about `bytes`.
    pub fn mapping_bytes(bytes: usize) -> usize {
        PREAMBLE_BYTES + (bytes / CHUNK_BYTES).clamp(MIN_CHUNKS, MAX_CHUNKS) * CHUNK_BYTES
    }

    /// `None` unless [`Self::mapping_bytes`] can give `length`.
    ///
    /// # Safety
    ///
    /// `start` is `length` writable bytes that began as zeros, is aligned to a page, and outlives
    /// the ring and its copies.
    pub unsafe fn new(start: NonNull<u8>, length: usize) -> Option<Self> {
        let bytes = length.checked_sub(PREAMBLE_BYTES)?;
        (Self::mapping_bytes(bytes) == length)
            .then_some(Self { start, chunks: bytes / CHUNK_BYTES })
    }

    /// The start and the length of the shared memory.
    pub fn mapping(&self) -> (NonNull<u8>, usize) {
        (self.start, PREAMBLE_BYTES + self.capacity())
    }

    pub fn capacity(&self) -> usize {
        self.chunks * CHUNK_BYTES
    }

    #[inline(always)]
    pub fn control(&self) -> &Control {
        &self.preamble().control
    }

    /// Reserves the first `length` bytes of a record of type `T`. `None` if the ring is full.
    #[inline(always)]
    pub fn reserve<T>(&self, length: usize) -> Option<Entry> {
        const { assert!(WORD + size_of::<T>() <= CHUNK_END) };
        let length = length.min(size_of::<T>()).next_multiple_of(WORD);
        let cursor = &self.preamble().cursor.0;
        let offset = loop {
            let seen = cursor.load(Acquire);
            let offset = self.checked(seen)?;
            if offset % CHUNK_BYTES + WORD + length > CHUNK_END {
                self.start_chunk(offset)?;
            } else if cursor
                .compare_exchange_weak(seen, seen + (WORD + length) as u64, AcqRel, Relaxed)
                .is_ok()
            {
                break offset;
            }
        };
        let (header, word) = (self.word_at(offset), (size_of::<T>() as u64) << 32 | length as u64);
        // SAFETY: the word is inside the ring.
        unsafe { header.as_ref() }.store(word | BUSY, Relaxed);
        Some(Entry { header, word })
    }

    /// If `entry` is the first of its chunk, that chunk's index, which is how many others were in use.
    #[inline(always)]
    pub fn chunk_started_by(&self, entry: &Entry) -> Option<usize> {
        let offset = entry.header.addr().get() - self.word_at(0).addr().get();
        offset.is_multiple_of(CHUNK_BYTES).then_some(offset / CHUNK_BYTES)
    }

    /// Moves the cursor on from `end`, unless another thread does so first.
    #[cold]
    fn start_chunk(&self, end: usize) -> Option<()> {
        let cursor = &self.preamble().cursor.0;
        let Some(next) = (0..self.chunks).find(|&chunk| self.try_claim(chunk)) else {
            return (cursor.load(Acquire) != end as u64).then_some(());
        };
        match cursor.compare_exchange(end as u64, (next * CHUNK_BYTES) as u64, AcqRel, Relaxed) {
            Ok(_) => self.word(end).store(LINK | next as u64, Release),
            Err(_) => self.free(next),
        }
        Some(())
    }

    fn try_claim(&self, chunk: usize) -> bool {
        let (flag, free) = (&self.preamble().in_use[chunk], u8::from(chunk == 0));
        self.is_free(chunk) && flag.compare_exchange(free, 1 - free, Acquire, Relaxed).is_ok()
    }

    fn is_free(&self, chunk: usize) -> bool {
        self.preamble().in_use[chunk].load(Relaxed) == u8::from(chunk == 0)
    }

    fn free(&self, chunk: usize) {
        self.preamble().in_use[chunk].store(u8::from(chunk == 0), Release);
    }

    #[inline(always)]
    fn checked(&self, offset: u64) -> Option<usize> {
        Some(offset as usize).filter(|&it| it < self.capacity() && it.is_multiple_of(WORD))
    }

    #[inline(always)]
    fn preamble(&self) -> &Preamble {
        // SAFETY: the memory starts with one, and any bytes are valid for its atomics.
        unsafe { self.start.cast().as_ref() }
    }

    /// `offset` is aligned and less than the capacity.
    #[inline(always)]
    fn word_at(&self, offset: usize) -> NonNull<AtomicU64> {
        // SAFETY: that is inside the memory.
        unsafe { self.start.add(PREAMBLE_BYTES + offset).cast() }
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the word is inside the memory, and aligned.
        unsafe { self.word_at(offset).as_ref() }
    }
}

impl Entry {
    /// The reserved bytes, which are aligned to a word.
    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.header.as_ptr().wrapping_add(1).cast()
    }

    #[inline(always)]
    pub fn submit(self) {
        // SAFETY: the header is in the ring, which outlives its entries.
        unsafe { self.header.as_ref() }.store(self.word, Release);
    }
}

/// The collector's position in a ring. The job can write anything there, so nothing is trusted.
#[derive(Debug)]
pub struct Reader {
    ring: Ring,
    offset: usize,
}

/// A record that is complete.
pub struct Peek<'a> {
    /// The size of its type, which tells the kinds apart. The words past `words` are zeros.
    pub size: usize,
    pub words: &'a [AtomicU64],
}

impl Reader {
    pub fn new(ring: Ring) -> Self {
        Self { ring, offset: 0 }
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Option<Peek<'_>> {
        let mut header = self.ring.word(self.offset).load(Acquire);
        if header & LINK != 0 {
            self.follow_link(header)?;
            header = self.ring.word(self.offset).load(Acquire);
        }
        let length = self.length(header).filter(|_| header & (BUSY | LINK) == 0)?;
        let first = self.ring.word_at(self.offset + WORD).as_ptr();
        // SAFETY: `length` has checked that the words end inside the chunk.
        let words = unsafe { core::slice::from_raw_parts(first, length / WORD) };
        Some(Peek { size: (header >> 32) as usize, words })
    }

    /// Moves past the record of `words` words that [`Self::peek`] gave.
    #[inline(always)]
    pub fn advance(&mut self, words: usize) {
        let end = self.offset % CHUNK_BYTES + WORD + words * WORD;
        self.offset += end.min(CHUNK_END) - self.offset % CHUNK_BYTES;
    }

    /// Whether every record that has been reserved has been read.
    pub fn is_at_end(&self) -> bool {
        self.ring.preamble().cursor.0.load(Acquire) == self.offset as u64
    }

    /// Once the writers are dead, moves past a record or a link that one left unfinished. False if
    /// there is no way on.
    pub fn skip_unfinished(&mut self) -> bool {
        let header = self.ring.word(self.offset).load(Acquire);
        if let Some(length) = self.length(header).filter(|_| header & BUSY != 0) {
            self.advance(length / WORD);
            return true;
        }
        // A record's header is written first, so the next word that is set is another's.
        let end = self.offset - self.offset % CHUNK_BYTES + CHUNK_END;
        let mut later = (self.offset + WORD..=end).step_by(WORD);
        let next = later.find(|&offset| self.ring.word(offset).load(Acquire) != 0);
        next.or_else(|| self.after_chunk()).inspect(|&offset| self.offset = offset).is_some()
    }

    /// Where the records go on when the rest of this chunk is zeros.
    fn after_chunk(&self) -> Option<usize> {
        let cursor = self.ring.checked(self.ring.preamble().cursor.0.load(Acquire))?;
        let [own, last] = [self.offset, cursor].map(|offset| offset / CHUNK_BYTES);
        if own == last {
            return (cursor > self.offset).then_some(cursor);
        }
        // The link is missing, so the order of any other chunks is unknown.
        let is_next =
            (0..self.ring.chunks).all(|it| it == own || it == last || self.ring.is_free(it));
        is_next.then_some(last * CHUNK_BYTES)
    }

    #[inline(always)]
    fn length(&self, header: u64) -> Option<usize> {
        let length = header as u32 as usize;
        let fits = self.offset % CHUNK_BYTES + WORD + length <= CHUNK_END;
        (fits && length != 0 && length.is_multiple_of(WORD)).then_some(length)
    }

    #[cold]
    fn follow_link(&mut self, header: u64) -> Option<()> {
        let next = Some(header as u32 as usize).filter(|&next| next < self.ring.chunks)?;
        let (chunk, used) = (self.offset / CHUNK_BYTES, self.offset % CHUNK_BYTES + WORD);
        // SAFETY: the bytes are inside the chunk, and all its writers have finished.
        unsafe { self.ring.word_at(chunk * CHUNK_BYTES).cast::<u8>().write_bytes(0, used) };
        self.ring.free(chunk);
        self.ring.control().chunks_read.fetch_add(1, Release);
        self.offset = next * CHUNK_BYTES;
        Some(())
    }
}
