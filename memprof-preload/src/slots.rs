//! Which hook and which original function each stub stands for.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::arch::{self, STUBS};

/// User addresses are below this bit, so a slot is one word: the hook above, the original below.
const HOOK_SHIFT: u32 = 56;

static SLOTS: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; STUBS];
/// A bit for each hook that some pointer leads to.
pub static INSTALLED: AtomicU64 = AtomicU64::new(0);

/// The hook's index, and the original's address.
#[inline(always)]
pub fn get(slot: usize) -> (usize, usize) {
    let word = SLOTS[slot % STUBS].load(Acquire);
    (word >> HOOK_SHIFT, word & ((1 << HOOK_SHIFT) - 1))
}

/// Makes `redirect` store the address of a stub that runs `hook` and then `original`.
pub fn install(hook: usize, original: usize, redirect: impl FnOnce(usize) -> bool) {
    if original == 0 || (arch::stub(0)..arch::stub(STUBS)).contains(&original) {
        return;
    }
    let word = hook << HOOK_SHIFT | original;
    let takes = |slot: &AtomicUsize| {
        slot.compare_exchange(0, word, Release, Relaxed).err().is_none_or(|it| it == word)
    };
    if SLOTS.iter().position(takes).is_some_and(|slot| redirect(arch::stub(slot))) {
        INSTALLED.fetch_or(1 << hook, Relaxed);
    }
}
