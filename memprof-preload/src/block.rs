//! Finds the `Block` of the allocation that PyTorch is reporting, to read its request.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

use memprof_common::block::{self, BlockRequest};
use memprof_common::python::Memory as _;

use crate::arch::Frame;
use crate::memory::{Checked, Trusted, word};
use crate::sys::MIN_PAGE_BYTES;

/// After the registers, this many words of the caller's frame may point to the block.
const FRAME_WORDS: u32 = 64;
/// Some build may keep no pointer to the block. After this many failures in a row, only one
/// allocation in each [`SEARCH_INTERVAL`] pays for a search.
const MAX_FAILED_SEARCHES: u32 = 8;
const SEARCH_INTERVAL: u32 = 1024;
/// A page that held a block is taken to be mapped until the time changes above this bit: 0.13 s.
const PERIOD_SHIFT: u32 = 27;
const PAGE_MASK: u64 = MIN_PAGE_BYTES as u64 - 1;

/// The place that last pointed to the block.
static PLACE: AtomicU32 = AtomicU32::new(0);
static FAILURES: AtomicU32 = AtomicU32::new(0);
/// Hashes of the page and the period of recent blocks, which spare a system call before each read.
static KNOWN_PAGES: [AtomicU64; 512] = [const { AtomicU64::new(0) }; _];

/// Stores the request in `arguments`, or that it is unknown.
#[inline(always)]
pub fn add_request(frame: &Frame, time: u64, arguments: &mut [u64; 6]) {
    let (place, failures) = (PLACE.load(Relaxed), FAILURES.load(Relaxed));
    let hinted =
        (failures == 0).then(|| request_at(pointer(frame, place), time, arguments)).flatten();
    hinted.or_else(|| search(frame, time, arguments)).unwrap_or_default().store(arguments);
}

#[cold]
fn search(frame: &Frame, time: u64, arguments: &[u64; 6]) -> Option<BlockRequest> {
    let failures = FAILURES.fetch_add(1, Relaxed);
    if failures >= MAX_FAILED_SEARCHES && !failures.is_multiple_of(SEARCH_INTERVAL) {
        return None;
    }
    (0..frame.candidates.len() as u32 + FRAME_WORDS).find_map(|place| {
        let request = request_at(pointer(frame, place), time, arguments)?;
        PLACE.store(place, Relaxed);
        FAILURES.store(0, Relaxed);
        Some(request)
    })
}

#[inline(always)]
fn pointer(frame: &Frame, place: u32) -> u64 {
    let index = u64::from(place).checked_sub(frame.candidates.len() as u64);
    match index {
        None => frame.candidates[place as usize],
        // The allocator's own callers take far more of the stack than this.
        Some(index) => word(&Trusted, frame.stack_pointer() + index * 8),
    }
}

#[inline(always)]
fn request_at(pointer: u64, time: u64, arguments: &[u64; 6]) -> Option<BlockRequest> {
    if !block::may_point_to_block(pointer) {
        return None;
    }
    let mut words = [0_u64; block::WORDS];
    let (first, last) =
        (pointer & !PAGE_MASK, (pointer + size_of_val(&words) as u64 - 1) & !PAGE_MASK);
    let key = memprof_common::python::mix(time >> PERIOD_SHIFT << 44, first + last);
    let known = &KNOWN_PAGES[(key >> 32) as usize % KNOWN_PAGES.len()];
    if known.load(Relaxed) == key {
        Trusted.read(pointer, bytemuck::bytes_of_mut(&mut words));
        return BlockRequest::find(&words, arguments);
    }
    Checked.read(pointer, bytemuck::bytes_of_mut(&mut words));
    BlockRequest::find(&words, arguments).inspect(|_| known.store(key, Relaxed))
}
