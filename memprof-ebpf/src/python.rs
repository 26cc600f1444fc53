//! Takes the calling thread's Python stack. A stack and the names in it are sent once; after that
//! it is only an id.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::helpers::bpf_probe_read_kernel;
use aya_ebpf::helpers::generated::bpf_get_current_task;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, LruHashMap, PerCpuArray};
use memprof_common::python::{self, Buffer, MAX_FRAMES, Memory as _};
use memprof_common::thread_list::{self, LastSearch};
use memprof_common::{
    Header, Interpreter, ModuleStack, PythonCode, PythonLineTable, TracedInterpreter,
};

use crate::ring;
use crate::user::{self, UserMemory};

/// How many programs on one CPU can be preempted in mid-walk before a stack is skipped.
const WORKSPACES_PER_CPU: u32 = 4;

/// Each traced Python, by PID. The collector fills the map.
#[map]
static INTERPRETERS: HashMap<u32, TracedInterpreter> = HashMap::with_max_entries(16384, 0);

#[map]
static SENT_STACKS: LruHashMap<u64, u8> = LruHashMap::with_max_entries(1 << 16, 0);

/// The code objects already sent, by the interpreter's seed and the code's address.
#[map]
static SENT_CODE: LruHashMap<[u64; 2], u8> = LruHashMap::with_max_entries(1 << 15, 0);

/// By a hash of the interpreter's seed and the thread.
#[map]
static THREAD_STATES: LruHashMap<u64, LastSearch> = LruHashMap::with_max_entries(1 << 13, 0);

#[map]
static WORKSPACE: PerCpuArray<Workspace> = PerCpuArray::with_max_entries(WORKSPACES_PER_CPU, 0);

#[repr(C)]
struct Workspace {
    claims: u64,
    record: ModuleStack,
    buffer: Buffer,
}

#[inline(always)]
pub fn has_interpreter(pid: u32) -> bool {
    INTERPRETERS.get_ptr(pid).is_some()
}

#[inline(always)]
pub fn invalidate_code(pid: u32, code: u64) {
    let Some(traced) = INTERPRETERS.get_ptr_mut(pid) else { return };
    // SAFETY: a map's value outlives the program.
    unsafe {
        let _ = SENT_CODE.remove([(*traced).interpreter.seed, code]);
        ring::add(&raw mut (*traced).interpreter.epoch, 1);
    }
}

#[inline(never)]
pub fn is_collecting(pid: u32) -> bool {
    let Some(traced) = INTERPRETERS.get_ptr_mut(pid) else { return false };
    // SAFETY: at worst the collector replaces it meanwhile, or another thread makes the same change.
    let interpreter = unsafe { &mut (*traced).interpreter };
    let flag = main_interpreter(interpreter).wrapping_add(interpreter.collecting_flag[1]);
    // `gc.collecting` is an `int`, which is 1 during a collection.
    user::read::<u32>(flag) == Some(1)
}

#[inline(always)]
fn main_interpreter(interpreter: &mut Interpreter) -> u64 {
    let Interpreter { collecting_flag: [pointer, _], main, layout, .. } = interpreter;
    // Before 3.11 the main interpreter is on the heap, and may be re-created.
    if *main == 0 || layout.minor_version < 11 {
        *main = user::read(*pointer).unwrap_or(0);
    }
    *main
}

/// The stack's id, or 0 if there is none.
#[inline(always)]
pub fn stack(header: &Header) -> u64 {
    let Some(traced) = INTERPRETERS.get_ptr_mut(header.pid) else { return 0 };
    // SAFETY: at worst the collector replaces it meanwhile, and rejects what is then read.
    let traced = unsafe { &mut *traced };
    let Some(workspace) = claim_workspace() else { return 0 };
    // SAFETY: the claim makes it ours.
    let Workspace { record, buffer, .. } = unsafe { &mut *workspace };
    let frame = current_frame(header, &mut traced.interpreter, buffer);
    let is_known = walk(traced, frame, record, buffer)
        && (SENT_STACKS.get_ptr(record.stack.id).is_some() || send_stack(header, traced, record));
    let id = if is_known { record.stack.id } else { 0 };
    // SAFETY: it is a map's value.
    unsafe { ring::add(&raw mut (*workspace).claims, -1) };
    id
}

#[inline(always)]
fn claim_workspace() -> Option<*mut Workspace> {
    let mut index = 0;
    while index < WORKSPACES_PER_CPU {
        let workspace = WORKSPACE.get_ptr_mut(index)?;
        // SAFETY: it is a map's value, and a program stays on its CPU.
        unsafe {
            let claims = &raw mut (*workspace).claims;
            ring::add(claims, 1);
            if claims.read_volatile() == 1 {
                return Some(workspace);
            }
            ring::add(claims, -1);
        }
        index += 1;
    }
    None
}

/// False if the thread is in no Python code.
#[inline(never)]
fn walk(
    traced: &TracedInterpreter,
    frame: u64,
    record: &mut ModuleStack,
    buffer: &mut Buffer,
) -> bool {
    let (interpreter, ModuleStack { stack, module }) = (&traced.interpreter, record);
    stack.epoch = interpreter.epoch;
    let seed = python::mix(interpreter.seed, stack.epoch);
    // The call's frame stays in memory, where the verifier does not follow each value that it can have.
    let call_frame = &raw mut *module;
    // SAFETY: the pointer comes from a reference, which is not used meanwhile.
    let hash = unsafe {
        call_frame.write_volatile(0);
        let on_frame = |frame, code| {
            if code == traced.module_call && call_frame.read_volatile() == 0 {
                call_frame.write_volatile(frame);
            }
        };
        python::walk_with(
            &UserMemory,
            &interpreter.layout,
            frame,
            seed,
            buffer,
            &mut stack.frames,
            on_frame,
        )
    };
    if *module != 0 {
        *module = python::first_argument(&UserMemory, &interpreter.layout, *module);
    }
    // Ids are odd, so that none is 0 or `Hit::IN_COLLECTION`.
    stack.id = python::mix(hash, *module) | 1;
    stack.frames.volatile_count() != 0
}

/// Where the walk starts, or 0.
#[inline(never)]
fn current_frame(header: &Header, interpreter: &mut Interpreter, buffer: &mut Buffer) -> u64 {
    let Some(thread) = thread_pointer() else { return 0 };
    if interpreter.layout.minor_version < thread_list::MIN_MINOR_VERSION {
        return python::current_frame(&UserMemory, &interpreter.layout, thread, buffer)
            .unwrap_or(0);
    }
    // A new thread often gets an old one's `struct pthread`, but not its id.
    let key = python::mix(interpreter.seed, header.thread.into());
    // SAFETY: a map's value outlives the program, and any bytes make a valid one.
    let before = THREAD_STATES.get_ptr(key).map_or_else(LastSearch::default, |it| unsafe { *it });
    let (main, mut last) = (main_interpreter(interpreter), before);
    let frame =
        thread_list::current_frame(&UserMemory, &interpreter.layout, main, thread, &mut last);
    if last != before {
        let _ = THREAD_STATES.insert(key, last, 0);
    }
    frame
}

/// The address of the calling thread's `struct pthread`.
#[inline(always)]
fn thread_pointer() -> Option<u64> {
    let offset = ring::SETTINGS.get(0)?.thread_pointer_offset;
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_kernel((bpf_get_current_task() + offset) as *const u64) }.ok()
}

#[inline(never)]
fn send_stack(header: &Header, traced: &mut TracedInterpreter, record: &mut ModuleStack) -> bool {
    let stack = &mut record.stack;
    let Some(wakeup) = ring::wakeup_for_stack() else { return false };
    for index in 0..MAX_FRAMES {
        if index >= stack.frames.volatile_count() {
            break;
        }
        if !send_code(header, traced, stack.frames.frames[index].code) {
            return false;
        }
    }
    stack.header = *header;
    // Only what is in the ring buffer may count as sent.
    ring::RING.output::<ModuleStack>(&*record, wakeup).is_ok()
        && SENT_STACKS.insert(record.stack.id, 1, 0).is_ok()
}

#[inline(never)]
fn send_code(header: &Header, traced: &mut TracedInterpreter, address: u64) -> bool {
    let interpreter = &traced.interpreter;
    let key = [interpreter.seed, address];
    if SENT_CODE.get_ptr(key).is_some() {
        return true;
    }
    let Some(mut entry) = ring::RING.reserve::<PythonCode>(0) else { return false };
    // SAFETY: the record is ours until it is submitted, and any bytes make a valid one.
    let record = unsafe { entry.assume_init_mut() };
    record.header = *header;
    record.code.read(&UserMemory, &interpreter.layout, address);
    if record.code.name.is_module_call() {
        traced.module_call = address;
    }
    let (table, size) = (record.code.line_table_address, record.code.line_table_size);
    entry.submit(BPF_RB_NO_WAKEUP.into());
    let _ = SENT_CODE.insert(key, 1, 0);
    if size > python::MAX_INLINE_LINE_TABLE_BYTES as u64 {
        send_line_table(header, address, table, size);
    }
    true
}

#[inline(always)]
fn send_line_table(header: &Header, code: u64, table: u64, size: u64) {
    let Some(mut entry) = ring::RING.reserve::<PythonLineTable>(0) else { return };
    // SAFETY: the record is ours until it is submitted, and any bytes make a valid one.
    let record = unsafe { entry.assume_init_mut() };
    let bytes = python::prefix(&mut record.bytes, size);
    // A fault leaves zeros, which the collector sees are not the table.
    UserMemory.read(table, bytes);
    (record.header, record.code, record.size) = (*header, code, bytes.len() as u64);
    entry.submit(BPF_RB_NO_WAKEUP.into());
}
