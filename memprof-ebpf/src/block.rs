//! Finds the `Block` of the allocation that PyTorch is reporting, to read its request.

use core::mem::MaybeUninit;

use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use memprof_common::block::{self, BlockRequest};

use crate::user;
use crate::x86_64::{CANDIDATE_REGISTERS, Registers};

/// The places that may point to the block: some registers, then words of the caller's frame.
const PLACES: u32 = CANDIDATE_REGISTERS as u32 + 64;
/// Some build may keep no pointer to the block. After this many failures in a row, only one
/// allocation in each [`SEARCH_INTERVAL`] pays for a search.
const MAX_FAILED_SEARCHES: u32 = 8;
const SEARCH_INTERVAL: u32 = 1024;

#[derive(Clone, Copy)]
#[repr(C)]
struct Hint {
    /// The place that last pointed to the block.
    place: u32,
    failures: u32,
}

/// By attachment and process.
#[map]
static BLOCK_HINTS: LruHashMap<u64, Hint> = LruHashMap::with_max_entries(4096, 0);

/// Stores the request in `arguments`, or that it is unknown.
#[inline(never)]
pub fn add_request(registers: Registers, owner: u64, arguments: &mut [u64; 6]) {
    BlockRequest::default().store(arguments);
    // SAFETY: a map value outlives the program, and any value is a valid hint.
    let known = BLOCK_HINTS.get_ptr(owner).map(|hint| unsafe { *hint });
    let Hint { mut place, failures } = known.unwrap_or(Hint { place: 0, failures: 0 });
    let mut is_found = try_place(registers, place, arguments);
    if is_found && failures == 0 {
        return;
    }
    if !is_found && (failures < MAX_FAILED_SEARCHES || failures.is_multiple_of(SEARCH_INTERVAL)) {
        for other in 0..PLACES {
            if try_place(registers, other, arguments) {
                (place, is_found) = (other, true);
                break;
            }
        }
    }
    let failures = if is_found { 0 } else { failures.wrapping_add(1) };
    // If this fails, the search is only repeated.
    let _ = BLOCK_HINTS.insert(owner, Hint { place, failures }, 0);
}

/// Stores the request if `place` points to the block.
#[inline(never)]
fn try_place(registers: Registers, place: u32, arguments: &mut [u64; 6]) -> bool {
    let pointer = match place.checked_sub(CANDIDATE_REGISTERS as u32) {
        None => registers.candidates()[place as usize % CANDIDATE_REGISTERS],
        Some(word) => user::read(registers.stack_pointer() + u64::from(word) * 8).unwrap_or(0),
    };
    if !block::may_point_to_block(pointer) {
        return false;
    }
    let mut words = MaybeUninit::uninit();
    let request = BlockRequest::find(user::read_words(pointer, &mut words), arguments);
    request.inspect(|request| request.store(arguments)).is_some()
}
