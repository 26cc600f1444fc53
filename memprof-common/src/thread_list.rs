//! Finds a thread's `PyThreadState` in its interpreter's list, for CPython 3.15.
//!
//! Older versions keep it among the thread's pthread keys. 3.15 has a `thread_local` variable
//! instead, which no exported symbol locates. Like [`crate::python`], this suits the eBPF verifier.

use crate::offsets::RuntimeOffsets;
use crate::python::{Layout, Memory};

pub const MIN_MINOR_VERSION: u8 = 15;
/// The main thread is found however many there are. Of the others, only this many of the newest.
const MAX_THREADS: usize = 256;

// `struct pythreads`, from its `head` (`Include/internal/pycore_interp_structs.h`).
const NEXT_UNIQUE_ID_BEFORE_HEAD: u64 = 8;
const MAIN_AFTER_HEAD: u64 = 16;
// `PyThreadState` (`Include/cpython/pystate.h`).
const STATE_PREV: u64 = 0;
const STATE_NEXT: u64 = 8;
const STATE_BASE_FRAME: u64 = 80;

/// The result of a thread's last search, which its caller keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct LastSearch {
    /// The thread's `PyThreadState`, which may since have been freed, or 0.
    state: u64,
    /// `threads.next_unique_id` at the time. It changes whenever a thread state is created.
    next_unique_id: u64,
}

/// Like [`crate::python::current_frame`], but 0 if the thread runs no Python code. `interpreter`
/// is the address of the `PyInterpreterState`.
#[inline(always)]
pub fn current_frame(
    memory: &impl Memory,
    layout: &Layout,
    interpreter: u64,
    thread: u64,
    last: &mut LastSearch,
) -> u64 {
    let frame = running_frame(memory, layout, last.state, thread);
    if frame != 0 {
        return frame;
    }
    let head = interpreter.wrapping_add(RuntimeOffsets::of(MIN_MINOR_VERSION).threads_head);
    let next_unique_id = word(memory, head.wrapping_sub(NEXT_UNIQUE_ID_BEFORE_HEAD));
    if next_unique_id == last.next_unique_id {
        return 0;
    }
    let Some(state) = search(memory, layout, head, thread) else { return 0 };
    *last = LastSearch { state, next_unique_id };
    running_frame(memory, layout, state, thread)
}

#[inline(always)]
fn word(memory: &impl Memory, address: u64) -> u64 {
    let mut word = 0_u64;
    memory.read(address, bytemuck::bytes_of_mut(&mut word));
    word
}

#[inline(always)]
fn belongs_to(memory: &impl Memory, layout: &Layout, state: u64, thread: u64) -> bool {
    state != 0 && word(memory, state.wrapping_add(layout.thread_id.into())) == thread
}

/// A freed state may keep its `thread_id`, but it had returned to its base frame by then.
#[inline(always)]
fn running_frame(memory: &impl Memory, layout: &Layout, state: u64, thread: u64) -> u64 {
    if !belongs_to(memory, layout, state, thread) {
        return 0;
    }
    let current = word(memory, state.wrapping_add(layout.thread_frame.into()));
    if current == word(memory, state.wrapping_add(STATE_BASE_FRAME)) { 0 } else { current }
}

/// 0 if the thread has no state, and `None` if another thread changed the list meanwhile.
#[inline(always)]
fn search(memory: &impl Memory, layout: &Layout, head: u64, thread: u64) -> Option<u64> {
    let main = word(memory, head.wrapping_add(MAIN_AFTER_HEAD));
    if belongs_to(memory, layout, main, thread) {
        return Some(main);
    }
    let (mut state, mut newer) = (word(memory, head), 0);
    for _ in 0..MAX_THREADS {
        if state == 0 || belongs_to(memory, layout, state, thread) {
            return Some(state);
        }
        // `prev` is read last, so that it vouches for `next`.
        let next = word(memory, state.wrapping_add(STATE_NEXT));
        if word(memory, state.wrapping_add(STATE_PREV)) != newer {
            return None;
        }
        (newer, state) = (state, next);
    }
    Some(0)
}
