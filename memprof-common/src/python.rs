//! Reads a CPython thread's stack out of its process's memory, whoever does the reading: the
//! kernel programs or the preloaded library at an allocation, or the collector.
//!
//! The code is written for the eBPF verifier: each loop has a fixed bound, each index is masked, and
//! faults are combined instead of branched on.
//!
//! Offsets are for x86-64. Headers are named as in CPython's and glibc's source trees.

use bytemuck::{Pod, Zeroable};

#[doc(hidden)]
pub use crate::compat::python::*;

/// The walk's limit. Up to half of these can be the interpreter's entry frames, which are left out.
pub const MAX_FRAMES: usize = 160;
/// A longer file or function name is truncated.
pub const MAX_TEXT_BYTES: usize = 1024;
/// Enough for a function of some 200 lines. A longer table is sent in a record of its own.
pub const MAX_INLINE_LINE_TABLE_BYTES: usize = 4 << 10;

const PAGE_BYTES: u64 = 4096;
const BUFFER_MASK: usize = 8191;
/// The buffer offset for a single frame or thread state: past a page and a frame that straddles its end.
const SCRATCH_OFFSET: usize = PAGE_BYTES as usize + 256;

// glibc's `nptl/descr.h`, as of 2.36.
/// `struct pthread.specific_1stblock`: the values of a thread's first thread-specific keys.
const PTHREAD_SPECIFIC_1STBLOCK: u64 = 0x310;
/// The length of that array.
const PTHREAD_KEY_2NDLEVEL_SIZE: usize = 32;
/// `sizeof(struct pthread_key_data)`.
const PTHREAD_KEY_DATA_BYTES: usize = 16;
/// `struct pthread_key_data.data`.
const PTHREAD_KEY_DATA_DATA: usize = 8;

// `enum _frameowner`, in `Include/internal/pycore_frame.h` (from 3.14: `pycore_interpframe_structs.h`).
/// From 3.11: the frame is on its thread's data stack.
const FRAME_OWNED_BY_THREAD: u8 = 0;
/// Entry frames have this owner or a higher one. It is `FRAME_OWNED_BY_CSTACK` in 3.12 and 3.13,
/// and `FRAME_OWNED_BY_INTERPRETER` from 3.14.
const MIN_ENTRY_FRAME_OWNER: u8 = 3;
/// From 3.14 `f_executable` is a tagged pointer (`Include/internal/pycore_stackref.h`).
const PY_TAG_BITS: u64 = 3;
/// Before 3.11, `PyFrameObject.f_lasti` is an `int` (`Include/cpython/frameobject.h`).
const F_LASTI_MASK: u64 = 0xffff_ffff;
/// `PyFrameObject.f_localsplus`, in that header. Later, a frame's locals follow what the walk reads.
const F_LOCALSPLUS_3_9: u64 = 360;
const F_LOCALSPLUS_3_10: u64 = 352;

// These hold from 3.9 to 3.15, in builds with the GIL.
/// `PyObject.ob_type` (`Include/object.h`).
const OBJECT_OB_TYPE: u64 = 8;
/// `PyVarObject.ob_size` (`Include/object.h`).
const VAR_OBJECT_OB_SIZE: u64 = 16;
/// `PyBytesObject.ob_sval` (`Include/cpython/bytesobject.h`).
const BYTES_OB_SVAL: u64 = 32;
/// `PyASCIIObject.length` (`Include/cpython/unicodeobject.h`).
const ASCII_LENGTH: u64 = 16;
/// `PyASCIIObject.state`, followed by the positions of its bit fields `kind`, `compact` and `ascii`.
const ASCII_STATE: u64 = 32;
const STATE_KIND_SHIFT: u32 = 2;
const STATE_KIND_MASK: u64 = 7;
const STATE_COMPACT_SHIFT: u32 = 5;
const STATE_ASCII_SHIFT: u32 = 6;

/// Another process's memory.
pub trait Memory {
    /// Returns 0, or a fault's code and leaves zeros.
    fn read(&self, address: u64, into: &mut [u8]) -> i64;

    /// Whether a read is a plain load, so that copying a page of frames at once would only cost time.
    #[inline(always)]
    fn is_own(&self) -> bool {
        false
    }

    /// That load, of a frame's field.
    #[inline(always)]
    fn own_word(&self, address: u64) -> u64 {
        let mut word = 0_u64;
        self.read(address, bytemuck::bytes_of_mut(&mut word));
        word
    }
}

/// The struct offsets of one CPython version. Each field is an offset, unless it says otherwise.
///
/// | Fields | Struct | Header in `Include/` |
/// |---|---|---|
/// | `thread_*`, `c_frame_*` | `PyThreadState`, `_PyCFrame` | `cpython/pystate.h` |
/// | `frame_*`, 3.9 and 3.10 | `PyFrameObject` | `cpython/frameobject.h` |
/// | `frame_*`, 3.11 to 3.13 | `_PyInterpreterFrame` | `internal/pycore_frame.h` |
/// | `frame_*`, from 3.14 | `_PyInterpreterFrame` | `internal/pycore_interpframe_structs.h` |
/// | `code_*` | `PyCodeObject` | `cpython/code.h` |
/// | `*_text` | `PyASCIIObject`, `PyCompactUnicodeObject` | `cpython/unicodeobject.h` |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    /// Not an offset: the 11 of 3.11.
    pub minor_version: u8,
    /// `PyThreadState.thread_id`, which is the address of the thread's `struct pthread`.
    pub thread_id: u8,
    /// `PyThreadState.frame` up to 3.10, `.cframe` in 3.11 and 3.12, and `.current_frame` from 3.13.
    pub thread_frame: u8,
    /// `_PyCFrame.current_frame`, in 3.11 and 3.12.
    pub c_frame_frame: u8,
    /// Not an offset: how many bytes of a frame to read.
    pub frame_size: u8,
    /// `PyFrameObject.f_code`, `_PyInterpreterFrame.f_code` from 3.11, and `.f_executable` from 3.13.
    pub frame_code: u8,
    /// `PyFrameObject.f_back`, and `_PyInterpreterFrame.previous` from 3.11.
    pub frame_previous: u8,
    /// `PyFrameObject.f_lasti`, `_PyInterpreterFrame.prev_instr` from 3.11, and `.instr_ptr` from 3.13.
    pub frame_instruction: u8,
    /// `_PyInterpreterFrame.owner`, from 3.11.
    pub frame_owner: u8,
    /// `PyCodeObject.co_firstlineno`.
    pub code_first_line: u8,
    /// `PyCodeObject._co_firsttraceable`, from 3.11.
    pub code_first_traceable: u8,
    /// `PyCodeObject.co_filename`.
    pub code_file: u8,
    /// `PyCodeObject.co_name`.
    pub code_name: u8,
    /// `PyCodeObject.co_lnotab` in 3.9, and `.co_linetable` from 3.10.
    pub code_line_table: u8,
    /// `sizeof(PyASCIIObject)`, where a compact ASCII string's characters start.
    pub ascii_text: u8,
    /// `sizeof(PyCompactUnicodeObject)`, where any other compact string's characters start.
    pub wide_text: u8,
}

impl Layout {
    /// The offset of a frame's `localsplus`: its variables, and then its value stack.
    #[inline(always)]
    pub fn frame_slots(&self) -> u64 {
        match self.minor_version {
            9 => F_LOCALSPLUS_3_9,
            10 => F_LOCALSPLUS_3_10,
            _ => self.frame_size.into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    pub code: u64,
    /// From 3.11, the address of the instruction; before, the low half is its index.
    pub instruction: u64,
}

/// A stack's frames, innermost first.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Frames {
    pub count: u32,
    /// Not 0 if outer frames are missing.
    pub is_cut: u32,
    pub frames: [Frame; MAX_FRAMES],
}

/// Scratch space for the walk, which is too large for a kernel program's stack.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(8))]
pub struct Buffer([u8; BUFFER_MASK + 1]);

impl Buffer {
    /// `offset` is rounded down: eBPF builds an unaligned word from its bytes, in 22 instructions.
    #[inline(always)]
    fn word(&self, offset: usize) -> u64 {
        // SAFETY: the mask keeps all eight bytes inside, and aligned.
        unsafe { self.0.as_ptr().add(offset & BUFFER_MASK & !7).cast::<u64>().read() }
    }

    /// Reads through the enclosing word. The compiler drops a mask that only bounds, and Linux 6.1 then sees no bound.
    #[inline(always)]
    fn byte(&self, offset: usize) -> u8 {
        (self.word(offset) >> (offset % 8 * 8)) as u8
    }
}

#[inline(always)]
fn word(memory: &impl Memory, address: u64, faults: &mut i64) -> u64 {
    let mut word = 0_u64;
    *faults |= memory.read(address, bytemuck::bytes_of_mut(&mut word));
    word
}

/// The start for [`walk`], for the thread whose `struct pthread` is at `thread`, if it has run Python.
///
/// Its `PyThreadState` is the thread-specific value whose `thread_id` points back to the thread. The
/// GIL's holder is no guide, because PyTorch releases the GIL. From 3.15, use [`crate::thread_list`].
#[inline(always)]
pub fn current_frame(
    memory: &impl Memory,
    layout: &Layout,
    thread: u64,
    buffer: &mut Buffer,
) -> Option<u64> {
    memory.read(
        thread.wrapping_add(PTHREAD_SPECIFIC_1STBLOCK),
        &mut buffer.0[..PTHREAD_KEY_2NDLEVEL_SIZE * PTHREAD_KEY_DATA_BYTES],
    );
    for key in 0..PTHREAD_KEY_2NDLEVEL_SIZE {
        let state = buffer.word(key * PTHREAD_KEY_DATA_BYTES + PTHREAD_KEY_DATA_DATA);
        if state != 0 {
            // The frame comes before the id in every version, so one read gets both.
            let id = usize::from(layout.thread_id);
            memory.read(state, &mut buffer.0[SCRATCH_OFFSET..][..id + 8]);
            if buffer.word(SCRATCH_OFFSET + id) == thread {
                return Some(buffer.word(SCRATCH_OFFSET + usize::from(layout.thread_frame)));
            }
        }
    }
    None
}

/// The frames cached at the buffer's start: those that begin from `page` to `last` bytes after it.
#[derive(Default)]
struct CachedFrames {
    page: u64,
    last: u64,
}

impl CachedFrames {
    /// From 3.11 a thread's frames are contiguous, so one read gets `frame` and a page of callers.
    #[inline(always)]
    fn read_up_to(frame: u64, memory: &impl Memory, size: usize, buffer: &mut Buffer) -> Self {
        let (page, last) = (frame & !(PAGE_BYTES - 1), frame % PAGE_BYTES);
        if memory.read(page, &mut buffer.0[..last as usize + size]) == 0 {
            Self { page, last }
        } else {
            Self::default()
        }
    }
}

/// Fills `stack`, and returns a hash of it that starts from `seed`. `current` is the word at
/// [`Layout::thread_frame`] in a thread's state.
#[inline(always)]
pub fn walk(
    memory: &impl Memory,
    layout: &Layout,
    current: u64,
    seed: u64,
    buffer: &mut Buffer,
    stack: &mut Frames,
) -> u64 {
    walk_with(memory, layout, current, seed, buffer, stack, |_, _| {})
}

/// The frame that a thread is running, or 0. `current` is as for [`walk`].
#[inline(always)]
pub fn innermost_frame(memory: &impl Memory, layout: &Layout, current: u64) -> u64 {
    match layout.minor_version {
        11 | 12 => word(memory, current.wrapping_add(layout.c_frame_frame.into()), &mut 0),
        _ => current,
    }
}

/// Whether a thread is in any Python code. `current` is as for [`walk`].
#[inline(always)]
pub fn has_frames(memory: &impl Memory, layout: &Layout, current: u64) -> bool {
    let frame = innermost_frame(memory, layout, current);
    // From 3.15 each chain ends in `PyThreadState.base_frame`, which an idle thread has too.
    frame != 0
        && (layout.minor_version < 15
            || word(memory, frame.wrapping_add(layout.frame_previous.into()), &mut 0) != 0)
}

/// The first argument of the function that runs in `frame`, or 0.
#[inline(always)]
pub fn first_argument(memory: &impl Memory, layout: &Layout, frame: u64) -> u64 {
    word(memory, frame.wrapping_add(layout.frame_slots()), &mut 0) & !PY_TAG_BITS
}

/// Like [`walk`], and calls `on_frame` with the address of each frame and of its code.
#[inline(always)]
pub fn walk_with(
    memory: &impl Memory,
    layout: &Layout,
    current: u64,
    seed: u64,
    buffer: &mut Buffer,
    stack: &mut Frames,
    on_frame: impl FnMut(u64, u64),
) -> u64 {
    stack.count = 0;
    let (hash, is_cut) =
        hash_frames(memory, layout, current, seed, buffer, on_frame, |it| stack.push(it));
    stack.is_cut = is_cut.into();
    hash
}

/// Like [`walk_with`], but gives each of the program's frames to `push`, and also returns whether
/// outer ones are missing.
#[inline(always)]
pub fn hash_frames(
    memory: &impl Memory,
    layout: &Layout,
    current: u64,
    seed: u64,
    buffer: &mut Buffer,
    mut on_frame: impl FnMut(u64, u64),
    mut push: impl FnMut(Frame),
) -> (u64, bool) {
    let mut frame = innermost_frame(memory, layout, current);
    let (size, has_data_stack) = (usize::from(layout.frame_size), layout.minor_version >= 11);
    let mut cached = CachedFrames::default();
    if has_data_stack && frame != 0 && !memory.is_own() {
        cached = CachedFrames::read_up_to(frame, memory, size, buffer);
    }
    let mut hash = seed;
    for _ in 0..MAX_FRAMES {
        if frame == 0 {
            break;
        }
        let mut start = frame.wrapping_sub(cached.page) as usize;
        if start as u64 > cached.last && !memory.is_own() {
            start = SCRATCH_OFFSET;
            if memory.read(frame, &mut buffer.0[SCRATCH_OFFSET..][..size]) != 0 {
                break;
            }
            // A generator's frame and an entry frame lie elsewhere, and their callers in the old page.
            if has_data_stack
                && buffer.byte(SCRATCH_OFFSET + usize::from(layout.frame_owner))
                    == FRAME_OWNED_BY_THREAD
            {
                cached = CachedFrames::read_up_to(frame, memory, size, buffer);
            }
        }
        let at = frame;
        let field = |offset: u8| match memory.is_own() {
            true => memory.own_word(at + u64::from(offset & !7)),
            false => buffer.word(start + usize::from(offset)),
        };
        let (code, instruction) =
            (field(layout.frame_code) & !PY_TAG_BITS, field(layout.frame_instruction));
        on_frame(frame, code);
        frame = field(layout.frame_previous);
        let instruction = match has_data_stack {
            true if (field(layout.frame_owner) >> (layout.frame_owner % 8 * 8)) as u8
                >= MIN_ENTRY_FRAME_OWNER =>
            {
                continue;
            }
            true => instruction,
            false => instruction & F_LASTI_MASK,
        };
        push(Frame { code, instruction });
        // The inner `mix` does not depend on `hash`, so the CPU can overlap the two.
        hash = mix(hash, mix(0, code) ^ instruction);
    }
    (mix(hash, u64::from(frame != 0)), frame != 0)
}

#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}

impl Frames {
    /// The count stays in memory, where the verifier does not follow each value that it can have.
    #[inline(always)]
    pub fn volatile_count(&self) -> usize {
        // SAFETY: the pointer comes from a reference.
        unsafe { core::ptr::read_volatile(&raw const self.count) as usize }
    }

    #[inline(always)]
    fn push(&mut self, frame: Frame) {
        let count = self.volatile_count();
        if let Some(slot) = self.frames.get_mut(count) {
            *slot = frame;
            self.count = count as u32 + 1;
        }
    }
}

/// A `str`: `size` bytes, in characters of `width` bytes each.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Text {
    pub size: u32,
    /// `PyASCIIObject.state.kind`, or 0 if the string is not compact.
    pub width: u32,
    pub bytes: [u8; MAX_TEXT_BYTES],
}

/// The parts of a `PyCodeObject` that turn its frames into names and lines.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Code {
    pub address: u64,
    /// Not 0 if some of it could not be read.
    pub faults: i64,
    pub object_type: u64,
    pub first_line: u32,
    /// Frames before this instruction are not the program's.
    pub first_traceable: u32,
    pub line_table_address: u64,
    /// The table's full size, which may be more than was copied.
    pub line_table_size: u64,
    pub file: Text,
    pub name: Text,
    pub line_table: [u8; MAX_INLINE_LINE_TABLE_BYTES],
}

impl Code {
    #[inline(always)]
    pub fn read(&mut self, memory: &impl Memory, layout: &Layout, address: u64) {
        let mut faults = 0;
        let mut field = |offset: u64| word(memory, address.wrapping_add(offset), &mut faults);
        self.address = address;
        self.object_type = field(OBJECT_OB_TYPE);
        self.first_line = field(layout.code_first_line.into()) as u32;
        self.first_traceable = field(layout.code_first_traceable.into()) as u32;
        let (file, name, table) = (
            field(layout.code_file.into()),
            field(layout.code_name.into()),
            field(layout.code_line_table.into()),
        );
        self.line_table_address = table.wrapping_add(BYTES_OB_SVAL);
        self.line_table_size = word(memory, table.wrapping_add(VAR_OBJECT_OB_SIZE), &mut faults);
        faults |= memory
            .read(self.line_table_address, prefix(&mut self.line_table, self.line_table_size));
        self.faults =
            faults | self.file.read(memory, layout, file) | self.name.read(memory, layout, name);
    }
}

impl Text {
    /// Whether this names the method of `torch.nn.Module` that every module's call goes through.
    // Inlined, its branches cost Linux 6.1's verifier a fifth of the instructions that it allows.
    #[inline(never)]
    pub fn is_module_call(&self) -> bool {
        const NAME: &[u8; 18] = b"_wrapped_call_impl";
        let word =
            |bytes: &[u8], at: usize| bytemuck::pod_read_unaligned::<u64>(&bytes[at..at + 8]);
        self.size as usize == NAME.len()
            && word(&self.bytes, 0) == word(NAME, 0)
            && word(&self.bytes, 8) == word(NAME, 8)
            && self.bytes[16] == NAME[16]
            && self.bytes[17] == NAME[17]
    }

    #[inline(always)]
    fn read(&mut self, memory: &impl Memory, layout: &Layout, address: u64) -> i64 {
        let mut faults = 0;
        let length = word(memory, address.wrapping_add(ASCII_LENGTH), &mut faults);
        let state = word(memory, address.wrapping_add(ASCII_STATE), &mut faults);
        let (width, is_compact, is_ascii) = (
            state >> STATE_KIND_SHIFT & STATE_KIND_MASK,
            state >> STATE_COMPACT_SHIFT & 1,
            state >> STATE_ASCII_SHIFT & 1,
        );
        let start =
            is_ascii * u64::from(layout.ascii_text) + (1 - is_ascii) * u64::from(layout.wide_text);
        let bytes = prefix(&mut self.bytes, length.wrapping_mul(width));
        (self.size, self.width) = (bytes.len() as u32, (width * is_compact) as u32);
        faults | memory.read(address.wrapping_add(start), bytes)
    }
}

/// The first `size` bytes, or all of them if there are fewer.
#[inline(always)]
pub fn prefix(bytes: &mut [u8], size: u64) -> &mut [u8] {
    let size = size.min(bytes.len() as u64) as usize;
    &mut bytes[..size]
}
