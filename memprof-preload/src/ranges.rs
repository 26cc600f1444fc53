//! Tells the end of a `record_function` range from that of an operator, by its object.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

/// The `RecordFunction` follows a virtual table and reference counts in a `PythonRecordFunction`.
const MAX_MEMBER_OFFSET: u64 = 32;

/// The `PythonRecordFunction` of each open range.
static OPEN: [AtomicU64; 512] = [const { AtomicU64::new(0) }; _];
/// No later place has ever been used.
static USED: AtomicU32 = AtomicU32::new(0);

/// False if too many ranges are open, so that this one's end would be missed.
pub fn open(object: u64) -> bool {
    let place = OPEN.iter().position(|it| it.compare_exchange(0, object, Relaxed, Relaxed).is_ok());
    place.inspect(|&place| _ = USED.fetch_max(place as u32 + 1, Relaxed)).is_some()
}

/// Whether `record_function` was an open range's.
pub fn close(record_function: u64) -> bool {
    OPEN.iter().take(USED.load(Relaxed) as usize).any(|place| {
        let object = place.load(Relaxed);
        record_function.wrapping_sub(object) <= MAX_MEMBER_OFFSET
            && place.compare_exchange(object, 0, Relaxed, Relaxed).is_ok()
    })
}

/// The ranges that a fork's parent has open are not the child's.
pub fn forget_all() {
    OPEN.iter().take(USED.load(Relaxed) as usize).for_each(|place| place.store(0, Relaxed));
}
