//! Reads a CPython thread's stack out of its process's memory, whoever does the reading: the
//! kernel programs at an allocation, or the collector.
//!
//! It is written for the eBPF verifier: each loop has a fixed bound, each index is masked, and
//! faults are combined instead of branched on.

use bytemuck::{Pod, Zeroable};

/// Up to half of them can be the interpreter's own entry frames, which are left out.
pub const MOST_FRAMES: usize = 160;
pub const LONGEST_TEXT: usize = 1024;
/// Enough for a function of some 200 lines. A longer table is sent by itself.
pub const SHORT_LINE_TABLE: usize = 4 << 10;

const PAGE: u64 = 4096;
const BUFFER_MASK: usize = 8191;
/// Where in the buffer a lone frame or a thread's state goes: past a page, and a frame that ends beyond it.
const ASIDE: usize = PAGE as usize + 256;

/// glibc keeps the values of a thread's first 32 keys in its `struct pthread`, as pairs of a
/// sequence number and the value.
const THREAD_KEYS: usize = 32;
const THREAD_KEYS_OFFSET: u64 = 0x310;

const OWNED_BY_THREAD: u8 = 0;
/// From here on, the owners are the interpreter's entry frames.
const OWNED_BY_C: u8 = 3;

/// Another process's memory.
pub trait Memory {
    /// Returns 0, or a fault's code and leaves zeros.
    fn read(&self, address: u64, into: &mut [u8]) -> i64;
}

/// Where one version of CPython keeps things. Each field is an offset, unless it says otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    /// Not an offset: the 11 of 3.11.
    pub minor_version: u8,
    pub thread_id: u8,
    pub thread_frame: u8,
    /// In 3.11 and 3.12, that points to a C frame, which has the Python frame here.
    pub c_frame_frame: u8,
    /// Not an offset: how much of a frame to read.
    pub frame_size: u8,
    pub frame_code: u8,
    pub frame_previous: u8,
    pub frame_instruction: u8,
    pub frame_owner: u8,
    pub code_first_line: u8,
    pub code_first_traceable: u8,
    pub code_file: u8,
    pub code_name: u8,
    pub code_line_table: u8,
    pub ascii_text: u8,
    pub wide_text: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    pub code: u64,
    /// From 3.11, the address of the instruction; before, the low half is its index.
    pub instruction: u64,
}

/// Innermost first.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Frames {
    pub count: u32,
    /// Not 0 if outer frames are missing.
    pub is_cut: u32,
    pub frames: [Frame; MOST_FRAMES],
}

/// Working space, which is too large for a kernel program's stack.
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

    /// Through its word. The compiler drops a mask that only bounds, and Linux 6.1 then sees no bound.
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

/// What [`walk`] starts from, for the thread whose `struct pthread` is at `thread`, if it has run
/// Python. Its state is its own value of one of the first keys, and names the thread in turn. The GIL
/// has no part in this, as PyTorch releases it.
#[inline(always)]
pub fn current_frame(
    memory: &impl Memory,
    layout: &Layout,
    thread: u64,
    buffer: &mut Buffer,
) -> Option<u64> {
    memory.read(thread.wrapping_add(THREAD_KEYS_OFFSET), &mut buffer.0[..THREAD_KEYS * 16]);
    for key in 0..THREAD_KEYS {
        let state = buffer.word(key * 16 + 8);
        if state != 0 {
            // The frame comes before the id in every version, so one read gets both.
            let id = usize::from(layout.thread_id);
            memory.read(state, &mut buffer.0[ASIDE..][..id + 8]);
            if buffer.word(ASIDE + id) == thread {
                return Some(buffer.word(ASIDE + usize::from(layout.thread_frame)));
            }
        }
    }
    None
}

/// The frames that the buffer begins with: those that start from `page` to `last` bytes after it.
#[derive(Default)]
struct Copied {
    page: u64,
    last: u64,
}

impl Copied {
    /// From 3.11 a thread's frames lie one above the other, so one read gets `frame` and a page of callers.
    #[inline(always)]
    fn up_to(frame: u64, memory: &impl Memory, size: usize, buffer: &mut Buffer) -> Self {
        let (page, last) = (frame & !(PAGE - 1), frame % PAGE);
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
    let mut frame = current;
    if matches!(layout.minor_version, 11 | 12) {
        frame = word(memory, frame.wrapping_add(layout.c_frame_frame.into()), &mut 0);
    }
    let (size, is_stacked) = (usize::from(layout.frame_size), layout.minor_version >= 11);
    let mut copied = Copied::default();
    if is_stacked && frame != 0 {
        copied = Copied::up_to(frame, memory, size, buffer);
    }
    let mut hash = seed;
    stack.count = 0;
    for _ in 0..MOST_FRAMES {
        if frame == 0 {
            break;
        }
        let mut start = frame.wrapping_sub(copied.page) as usize;
        if start as u64 > copied.last {
            start = ASIDE;
            if memory.read(frame, &mut buffer.0[ASIDE..][..size]) != 0 {
                break;
            }
            // A generator's frame and an entry frame lie elsewhere, and their callers in the old page.
            if is_stacked && buffer.byte(ASIDE + usize::from(layout.frame_owner)) == OWNED_BY_THREAD
            {
                copied = Copied::up_to(frame, memory, size, buffer);
            }
        }
        let field = |offset: u8| buffer.word(start + usize::from(offset));
        // The low bits of the code's address are a tag in 3.14.
        let (code, instruction) = (field(layout.frame_code) & !3, field(layout.frame_instruction));
        frame = field(layout.frame_previous);
        let instruction = match is_stacked {
            true if buffer.byte(start + usize::from(layout.frame_owner)) >= OWNED_BY_C => continue,
            true => instruction,
            false => instruction & 0xffff_ffff,
        };
        stack.push(Frame { code, instruction });
        // The inner one need not wait for the frame before.
        hash = mix(hash, mix(0, code) ^ instruction);
    }
    stack.is_cut = u32::from(frame != 0);
    mix(hash, stack.is_cut.into())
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
        // SAFETY: it is a reference.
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
    /// 0 if it is not a plain string.
    pub width: u32,
    pub bytes: [u8; LONGEST_TEXT],
}

/// What turns a code object's frames into names and lines.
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
    /// It may be more than was copied.
    pub line_table_size: u64,
    pub file: Text,
    pub name: Text,
    pub line_table: [u8; SHORT_LINE_TABLE],
}

const OBJECT_TYPE: u64 = 8;
const OBJECT_SIZE: u64 = 16;
const STRING_STATE: u64 = 32;
const BYTES_DATA: u64 = 32;

impl Code {
    #[inline(always)]
    pub fn read(&mut self, memory: &impl Memory, layout: &Layout, address: u64) {
        let mut faults = 0;
        let mut field = |offset: u64| word(memory, address.wrapping_add(offset), &mut faults);
        self.address = address;
        self.object_type = field(OBJECT_TYPE);
        self.first_line = field(layout.code_first_line.into()) as u32;
        self.first_traceable = field(layout.code_first_traceable.into()) as u32;
        let (file, name, table) = (
            field(layout.code_file.into()),
            field(layout.code_name.into()),
            field(layout.code_line_table.into()),
        );
        self.line_table_address = table.wrapping_add(BYTES_DATA);
        self.line_table_size = word(memory, table.wrapping_add(OBJECT_SIZE), &mut faults);
        faults |= memory
            .read(self.line_table_address, prefix(&mut self.line_table, self.line_table_size));
        self.faults =
            faults | self.file.read(memory, layout, file) | self.name.read(memory, layout, name);
    }
}

impl Text {
    #[inline(always)]
    fn read(&mut self, memory: &impl Memory, layout: &Layout, address: u64) -> i64 {
        let mut faults = 0;
        let length = word(memory, address.wrapping_add(OBJECT_SIZE), &mut faults);
        let state = word(memory, address.wrapping_add(STRING_STATE), &mut faults);
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state >> 5 & 1, state >> 6 & 1);
        let start =
            is_ascii * u64::from(layout.ascii_text) + (1 - is_ascii) * u64::from(layout.wide_text);
        let bytes = prefix(&mut self.bytes, length.wrapping_mul(width));
        (self.size, self.width) = (bytes.len() as u32, (width * is_compact) as u32);
        faults | memory.read(address.wrapping_add(start), bytes)
    }
}

/// As much of `size` as fits.
#[inline(always)]
pub fn prefix(bytes: &mut [u8], size: u64) -> &mut [u8] {
    let size = size.min(bytes.len() as u64) as usize;
    &mut bytes[..size]
}
