//! The frame walk and code objects, on an interpreter's memory that is built by hand.
//!
//! Offsets here are literals from `offsetof`, so that a change to the tables shows.

use bytemuck::Zeroable as _;
use memprof_common::offsets;
use memprof_common::python::{self, Buffer, Code, Frames, MAX_FRAMES, Memory};
use memprof_common::thread_list::{self, LastSearch};
use proptest::prelude::*;

use super::{Build, Function};

const BASE: u64 = 0x10_0000;
const CODE_TYPE: u64 = 0x7000_0000;

/// Sixteen pages at `BASE`. Any other address faults.
struct FakeMemory(Vec<u8>);

impl FakeMemory {
    fn new() -> Self {
        Self(vec![0; 16 << 12])
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        self.0[(address - BASE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Writes each word at its offset from `object`.
    fn set(&mut self, object: u64, fields: &[(u64, u64)]) {
        fields.iter().for_each(|(offset, word)| self.write(object + offset, &word.to_le_bytes()));
    }

    /// A `_PyInterpreterFrame` of 3.14.
    fn set_frame(&mut self, frame: u64, code: u64, previous: u64, owner: u8) {
        self.set(frame, &[(0, code), (8, previous), (56, (code & !3) + 208)]);
        self.write(frame + 74, &[owner]);
    }
}

impl Memory for FakeMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> i64 {
        let start = address.wrapping_sub(BASE) as usize;
        let Some(bytes) = self.0.get(start..).and_then(|rest| rest.get(..into.len())) else {
            into.fill(0);
            return -14;
        };
        into.copy_from_slice(bytes);
        0
    }
}

fn build(minor_version: u8) -> Build {
    let (layout, code_size) = offsets::layout(minor_version).unwrap();
    Build { layout, code_size, code_type: CODE_TYPE, runtime: 0, code_dealloc: 0 }
}

/// Each frame's code and instruction, and whether outer frames are missing.
fn walk(memory: &FakeMemory, minor_version: u8, current: u64) -> (Vec<(u64, u64)>, bool) {
    let mut stack = Frames::zeroed();
    let layout = build(minor_version).layout;
    python::walk(memory, &layout, current, 0, &mut Buffer::zeroed(), &mut stack);
    let frames = stack.frames[..stack.count as usize].iter();
    (frames.map(|frame| (frame.code, frame.instruction)).collect(), stack.is_cut != 0)
}

#[test]
fn only_3_9_to_3_15_are_supported() {
    let supported = (0..=u8::MAX).filter(|&minor| offsets::layout(minor).is_some());
    assert_eq!(Vec::from_iter(supported), [9, 10, 11, 12, 13, 14, 15]);
}

#[test]
fn the_thread_state_is_the_key_value_that_points_back_to_the_thread() {
    let (pthread, other_value, state) = (BASE, BASE + 0x1000, BASE + 0x2000);
    let mut memory = FakeMemory::new();
    let current_frame = |memory: &FakeMemory| {
        python::current_frame(memory, &build(13).layout, pthread, &mut Buffer::zeroed())
    };
    memory.set(pthread, &[(0x318, other_value)]);
    memory.set(other_value, &[(72, 0xbad), (152, pthread + 8)]);
    assert_eq!(current_frame(&memory), None);

    memory.set(pthread, &[(0x508, state)]);
    memory.set(state, &[(72, 0xf00), (152, pthread)]);
    assert_eq!(current_frame(&memory), Some(0xf00));
}

/// A 3.15 interpreter at `BASE`, whose list has the states of the threads 3, 2 and 1.
fn three_threads() -> (FakeMemory, [u64; 3]) {
    let (mut memory, states) = (FakeMemory::new(), [0x3000, 0x4000, 0x5000].map(|it| BASE + it));
    let [first, second, third] = states;
    memory.set(BASE, &[(7328, 3), (7336, third), (7352, first)]);
    memory.set(third, &[(8, second), (72, 0xf3), (80, 0xb3), (176, 3)]);
    memory.set(second, &[(0, third), (8, first), (72, 0xf2), (80, 0xb2), (176, 2)]);
    memory.set(first, &[(0, second), (72, 0xf1), (80, 0xb1), (176, 1)]);
    (memory, states)
}

fn listed_frame(memory: &FakeMemory, thread: u64, last: &mut LastSearch) -> u64 {
    thread_list::current_frame(memory, &build(15).layout, BASE, thread, last)
}

#[test]
fn from_3_15_the_thread_state_is_in_the_interpreters_list() {
    let (memory, _) = three_threads();
    let frames = [1, 2, 3, 4].map(|it| listed_frame(&memory, it, &mut LastSearch::default()));
    assert_eq!(frames, [0xf1, 0xf2, 0xf3, 0]);
}

#[test]
fn a_freed_thread_state_gives_way_to_the_threads_next_one() {
    let ((mut memory, [_, second, third]), mut last) = (three_threads(), LastSearch::default());
    assert_eq!(listed_frame(&memory, 3, &mut last), 0xf3);
    memory.set(third, &[(72, 0xb3)]);
    assert_eq!(listed_frame(&memory, 3, &mut last), 0);

    let next = BASE + 0x6000;
    memory.set(next, &[(8, second), (72, 0xf4), (80, 0xb4), (176, 3)]);
    memory.set(BASE, &[(7336, next)]);
    assert_eq!(listed_frame(&memory, 3, &mut last), 0, "no search until a state is created");
    memory.set(BASE, &[(7328, 4)]);
    assert_eq!(listed_frame(&memory, 3, &mut last), 0xf4);
}

#[test]
fn a_search_of_a_list_that_was_changing_is_made_again() {
    let ((mut memory, [_, second, third]), mut last) = (three_threads(), LastSearch::default());
    memory.set(third, &[(0, 0xdead), (8, 0)]);
    assert_eq!(listed_frame(&memory, 2, &mut last), 0);
    assert_eq!(listed_frame(&memory, 1, &mut LastSearch::default()), 0xf1);

    memory.set(BASE, &[(7336, second)]);
    memory.set(second, &[(0, 0)]);
    assert_eq!(listed_frame(&memory, 2, &mut last), 0xf2);
}

#[test]
fn from_3_15_a_thread_with_only_its_base_frame_runs_no_code() {
    let (base_frame, frame) = (BASE, BASE + 0x1000);
    let mut memory = FakeMemory::new();
    memory.set(frame, &[(8, base_frame)]);
    let has_frames = |minor| {
        [0, base_frame, frame].map(|it| python::has_frames(&memory, &build(minor).layout, it))
    };
    assert_eq!((has_frames(14), has_frames(15)), ([false, true, true], [false, false, true]));
}

#[test]
fn f_lasti_is_read_without_the_field_after_it() {
    for (minor_version, f_lasti) in [(9, 104), (10, 96)] {
        let (inner, outer) = (BASE, BASE + 0x3000);
        let mut memory = FakeMemory::new();
        memory.set(inner, &[(24, outer), (32, 0xc100), (f_lasti, 77 << 32 | 6)]);
        memory.set(outer, &[(32, 0xc200), (f_lasti, 78 << 32 | 40)]);
        assert_eq!(walk(&memory, minor_version, inner), (vec![(0xc100, 6), (0xc200, 40)], false));
    }
}

#[test]
fn in_3_11_the_walk_starts_from_a_c_frame() {
    let (c_frame, outer, inner) = (BASE, BASE + 0x1020, BASE + 0x1100);
    let mut memory = FakeMemory::new();
    memory.set(c_frame, &[(8, inner)]);
    memory.set(inner, &[(32, 0xc100), (48, outer), (56, 0xc1c0)]);
    memory.set(outer, &[(32, 0xc200), (56, 0xc2c2)]);
    assert_eq!(walk(&memory, 11, c_frame), (vec![(0xc100, 0xc1c0), (0xc200, 0xc2c2)], false));
}

#[test]
fn entry_frames_are_skipped_and_generators_and_tagged_code_are_kept() {
    let (outer, inner, generator, entry) =
        (BASE + 0x20, BASE + 0x100, BASE + 0x5000, BASE + 0x9000);
    let mut memory = FakeMemory::new();
    memory.set_frame(inner, 0x1001, generator, 0);
    memory.set_frame(generator, 0x2000, entry, 1);
    memory.set_frame(entry, 0x3000, outer, 3);
    memory.set_frame(outer, 0x4000, 0, 0);
    let frames = vec![(0x1000, 0x10d0), (0x2000, 0x20d0), (0x4000, 0x40d0)];
    assert_eq!(walk(&memory, 14, inner), (frames, false));
}

#[test]
fn an_unreadable_caller_truncates_the_stack() {
    let mut memory = FakeMemory::new();
    memory.set_frame(BASE, 0x1000, 0xdead_0000, 0);
    assert_eq!(walk(&memory, 14, BASE), (vec![(0x1000, 0x10d0)], true));
}

#[test]
fn a_cycle_of_frames_ends_at_the_limit() {
    let mut memory = FakeMemory::new();
    memory.set_frame(BASE, 0x1000, BASE, 0);
    assert_eq!(walk(&memory, 14, BASE), (vec![(0x1000, 0x10d0); MAX_FRAMES], true));
}

/// A code object of 3.12 at `BASE`: `训练` in `train.py`, from line 10.
fn code_object() -> FakeMemory {
    let (file, name, table) = (BASE + 0x1000, BASE + 0x2000, BASE + 0x3000);
    let mut memory = FakeMemory::new();
    memory.set(BASE, &[(8, CODE_TYPE), (68, 10), (112, file), (120, name), (136, table), (176, 1)]);
    memory.set(file, &[(16, 8), (32, 0b110_0100)]);
    memory.write(file + 40, b"train.py");
    memory.set(name, &[(16, 2), (32, 0b010_1000)]);
    memory.write(name + 56, &[0xad, 0x8b, 0xc3, 0x7e]);
    // One code unit with no line, then two that are two lines further on.
    memory.set(table, &[(16, 4)]);
    memory.write(table + 32, &[0xf8, 0xe1, 4, 9]);
    memory
}

fn copy_code(memory: &FakeMemory) -> Code {
    let mut code = Code::zeroed();
    code.read(memory, &build(12).layout, BASE);
    code
}

#[test]
fn a_code_object_gives_its_names_and_lines() {
    let memory = code_object();
    let function = Function::new(&copy_code(&memory), build(12), 0, &memory).unwrap();
    assert_eq!((&*function.file, &*function.name), ("train.py", "训练"));
    let lines = [192, 194, 196, 198].map(|offset| function.line(BASE + offset));
    assert_eq!(lines, [None, Some(12), Some(12), None]);
    assert_eq!([192, 194].map(|offset| function.has_begun(BASE + offset)), [false, true]);
}

#[test]
fn an_object_of_another_type_is_no_function() {
    let mut memory = code_object();
    memory.set(BASE, &[(8, CODE_TYPE + 8)]);
    assert!(Function::new(&copy_code(&memory), build(12), 0, &memory).is_none());
}

#[test]
fn a_copy_that_faulted_is_read_again_unless_the_object_was_replaced() {
    let mut name_not_resident = code_object();
    name_not_resident.set(BASE, &[(120, 0xdead_0000)]);
    let copy = copy_code(&name_not_resident);
    let name = |memory: &FakeMemory| Function::new(&copy, build(12), 0, memory).map(|it| it.name);

    let mut memory = code_object();
    assert_eq!(name(&memory).as_deref(), Some("训练"));
    memory.write(BASE + 68, &[11]);
    assert_eq!(name(&memory), None);
}

/// Every address is readable, and pointers lead back into the same words.
struct WrappingMemory(Vec<u64>);

impl Memory for WrappingMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> i64 {
        let bytes: &[u8] = bytemuck::cast_slice(&self.0);
        into.iter_mut()
            .zip(bytes.iter().cycle().skip(address as usize % bytes.len()))
            .for_each(|(to, from)| *to = *from);
        0
    }
}

proptest! {
    #![proptest_config(crate::seeded(60))]

    #[test]
    fn memory_that_is_no_interpreter_gives_no_names(words in prop::collection::vec(prop_oneof![(1..64_u64).prop_map(|n| n * 8), any::<u64>()], 64), minor in 9..=15_u8) {
        let build = build(minor);
        let (memory, mut stack, mut code) = (WrappingMemory(words), Frames::zeroed(), Code::zeroed());
        python::walk(&memory, &build.layout, 8, 0, &mut Buffer::zeroed(), &mut stack);

        for frame in stack.frames[..stack.count as usize].iter().take(3) {
            code.read(&memory, &build.layout, frame.code);
            prop_assert!(Function::new(&code, build, 0, &memory).is_none());
        }
    }
}
