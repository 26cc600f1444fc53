//! Takes the calling thread's Python stack, without the GIL: no other thread changes its frames.
//! A stack and the names in it are sent once; after that it is only an id.

use core::mem::{MaybeUninit, offset_of};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64};

use bytemuck::Zeroable as _;
use memprof_common::offsets::{self, RuntimeOffsets};
use memprof_common::python::{self, Buffer, Frame, Layout, Memory};
use memprof_common::{Header, ModuleStack, PythonCode, PythonLineTable};

use crate::elf::{self, Object};
use crate::memory::{Checked, Trusted, word};
use crate::once::Once;
use crate::session::Session;

/// Keeps the ids apart from those that the kernel programs give.
const SEED: u64 = u64::from_be_bytes(*b"preload!");
/// A key may lie in any of this many neighbouring places of a table.
const WAYS: usize = 4;

static INTERPRETER: Once<Interpreter> = Once::new();
/// The main program is over, so the interpreter may soon free a daemon thread's frames under it.
pub static IS_ENDING: AtomicBool = AtomicBool::new(false);

pub struct Interpreter {
    pub layout: Layout,
    pub code_type: u64,
    pub runtime: u64,
    offsets: RuntimeOffsets,
    /// The address of `Py_IgnoreEnvironmentFlag`, or 0.
    ignore_environment: u64,
    /// `PyGILState_GetThisThreadState` and `PyGILState_Check`, which need no GIL.
    thread_state: extern "C" fn() -> u64,
    holds_gil: extern "C" fn() -> i32,
    /// `Py_IsInitialized`, which needs none either.
    is_initialized: extern "C" fn() -> i32,
}

#[inline(always)]
pub fn interpreter() -> Option<&'static Interpreter> {
    INTERPRETER.get()
}

/// Looks for an interpreter whose layout is known. Returns the object that has its code.
pub fn find() -> Option<Object> {
    let (object, thread_state) = elf::find(b"PyGILState_GetThisThreadState")?;
    let address = |name: &str| elf::find(name.as_bytes()).map(|(_, address)| address as u64);
    let minor = match offsets::VERSION_SYMBOLS.map(address) {
        [Some(version), ..] => (word(&Trusted, version) >> offsets::MINOR_VERSION_SHIFT) as u8,
        [_, Some(_), _] => 10,
        [_, _, Some(_)] => 9,
        _ => return None,
    };
    let ((layout, code_size), code_type) = (offsets::layout(minor)?, address("PyCode_Type")?);
    (word(&Trusted, code_type + offsets::TYPE_TP_BASICSIZE) == code_size).then_some(())?;
    let predicate = |name| {
        // SAFETY: both functions that are asked for have this type.
        Some(unsafe {
            core::mem::transmute::<usize, extern "C" fn() -> i32>(object.address_of(name)?)
        })
    };
    INTERPRETER.set(Interpreter {
        layout,
        code_type,
        runtime: address("_PyRuntime")?,
        offsets: RuntimeOffsets::of(minor),
        ignore_environment: address("Py_IgnoreEnvironmentFlag").unwrap_or(0),
        // SAFETY: this is the function's type.
        thread_state: unsafe {
            core::mem::transmute::<usize, extern "C" fn() -> u64>(thread_state)
        },
        holds_gil: predicate(b"PyGILState_Check")?,
        is_initialized: predicate(b"Py_IsInitialized")?,
    });
    Some(object)
}

impl Interpreter {
    #[inline(always)]
    pub fn is_finalizing(&self) -> bool {
        word(&Trusted, self.runtime + self.offsets.finalizing) != 0
    }

    #[inline(always)]
    pub fn is_collecting(&self) -> bool {
        let main = word(&Trusted, self.runtime + self.offsets.interpreters_main);
        // `gc.collecting` is an `int`, which is 1 during a collection.
        main != 0
            && !self.is_finalizing()
            && word(&Trusted, main + self.offsets.gc_collecting) as u32 == 1
    }

    pub fn ignores_environment(&self) -> bool {
        let mut flag = [0; 4];
        Trusted.read(self.ignore_environment, &mut flag);
        flag != [0; 4]
    }

    /// Whether this thread runs the interpreter, and no Python code.
    pub fn is_between_programs(&self) -> bool {
        let state = if self.is_finalizing() { 0 } else { (self.thread_state)() };
        // The interpreter's start-up also frees code outside any frame.
        if state == 0 || (self.holds_gil)() == 0 || (self.is_initialized)() == 0 {
            return false;
        }
        let current = word(&Trusted, state + u64::from(self.layout.thread_frame));
        !python::has_frames(&Trusted, &self.layout, current)
    }
}

/// The stack's id, or 0 if there is none.
#[inline(always)]
pub fn stack(session: &Session, header: &Header) -> u64 {
    let Some(interpreter) = interpreter() else { return 0 };
    match (interpreter.thread_state)() {
        0 => 0,
        state if IS_ENDING.load(Relaxed) || interpreter.is_finalizing() => {
            walk(&Checked, &interpreter.layout, state, session, header)
        }
        state => walk(&Trusted, &interpreter.layout, state, session, header),
    }
}

#[inline(never)]
fn walk(
    memory: &impl Memory,
    layout: &Layout,
    state: u64,
    session: &Session,
    header: &Header,
) -> u64 {
    let current = word(memory, state + u64::from(layout.thread_frame));
    let mut is_empty = true;
    let StackKey { id, .. } = identify(memory, layout, current, session, |_| is_empty = false);
    if is_empty {
        0
    } else if contains(&session.recent_stacks, id) {
        id
    } else if contains(&session.sent_stacks, id) {
        insert(&session.recent_stacks, id);
        id
    } else {
        walk_and_send(memory, layout, current, session, header)
    }
}

struct StackKey {
    id: u64,
    epoch: u64,
    module: u64,
    is_cut: bool,
}

#[inline(always)]
fn identify(
    memory: &impl Memory,
    layout: &Layout,
    current: u64,
    session: &Session,
    push: impl FnMut(Frame),
) -> StackKey {
    let (epoch, module_call) = (session.epoch.load(Acquire), session.module_call.load(Relaxed));
    let (mut call_frame, mut buffer) = (0, MaybeUninit::<Buffer>::uninit());
    let on_frame = |frame, code| {
        if code == module_call && call_frame == 0 {
            call_frame = frame;
        }
    };
    // SAFETY: it is plain bytes, and the walk reads only those that it has written.
    let buffer = unsafe { &mut *buffer.as_mut_ptr() };
    let (hash, is_cut) = python::hash_frames(
        memory,
        layout,
        current,
        python::mix(SEED, epoch),
        buffer,
        on_frame,
        push,
    );
    let module =
        if call_frame == 0 { 0 } else { python::first_argument(memory, layout, call_frame) };
    // Ids are odd, so that none is 0 or `Hit::IN_COLLECTION`.
    StackKey { id: python::mix(hash, module) | 1, epoch, module, is_cut }
}

#[cold]
#[inline(never)]
fn walk_and_send(
    memory: &impl Memory,
    layout: &Layout,
    current: u64,
    session: &Session,
    header: &Header,
) -> u64 {
    let (mut record, mut count) = (ModuleStack::zeroed(), 0);
    let stack = &mut record.stack;
    let StackKey { id, epoch, module, is_cut } =
        identify(memory, layout, current, session, |frame| {
            stack.frames.frames[count] = frame;
            count += 1;
        });
    (stack.frames.count, stack.frames.is_cut) = (count as u32, is_cut.into());
    (stack.header, stack.id, stack.epoch, record.module) = (*header, id, epoch, module);
    // Only what is in the ring may count as sent.
    let frames = &record.stack.frames.frames[..count];
    if !frames.iter().all(|frame| send_code(memory, layout, session, header, frame.code))
        || !session.send_with(|sent| *sent = record)
    {
        return 0;
    }
    insert(&session.sent_stacks, id);
    id
}

fn send_code(
    memory: &impl Memory,
    layout: &Layout,
    session: &Session,
    header: &Header,
    address: u64,
) -> bool {
    let key = code_key(address);
    if contains(&session.sent_code, key) {
        return true;
    }
    let (mut table, mut size) = (0, 0);
    let is_sent = session.send_with(|record: &mut PythonCode| {
        record.header = *header;
        record.code.read(memory, layout, address);
        if record.code.name.is_module_call() {
            session.module_call.store(address, Relaxed);
        }
        (table, size) = (record.code.line_table_address, record.code.line_table_size as usize);
    });
    if size > python::MAX_INLINE_LINE_TABLE_BYTES {
        const START: usize = offset_of!(PythonLineTable, bytes);
        let size = size.min(size_of::<PythonLineTable>() - START);
        let Some(entry) = session.reserve::<PythonLineTable>(START + size) else { return false };
        let record = entry.start().cast::<PythonLineTable>();
        // SAFETY: the entry has the fields before the table, and `size` bytes of that.
        unsafe {
            ((*record).header, (*record).code, (*record).size) = (*header, address, size as u64);
            memory.read(table, core::slice::from_raw_parts_mut(entry.start().add(START), size));
        }
        entry.submit();
    }
    if is_sent {
        let (word, bit) = ever_sent(session, key);
        word.fetch_or(bit, Relaxed);
        insert(&session.sent_code, key);
    }
    is_sent
}

/// A new code object may reuse the address, so the ids of all stacks change if this one was in any.
pub fn on_code_freed(session: &Session, address: u64) {
    let key = code_key(address);
    let (word, bit) = ever_sent(session, key);
    if word.load(Relaxed) & bit != 0 {
        for place in places(&session.sent_code, key) {
            let _ = place.compare_exchange(key, 0, Relaxed, Relaxed);
        }
        session.epoch.fetch_add(1, Release);
    }
}

/// Each address has a key of its own.
fn code_key(address: u64) -> u64 {
    python::mix(SEED, address)
}

fn ever_sent(session: &Session, key: u64) -> (&AtomicU64, u64) {
    let words = &session.ever_sent_code;
    (&words[(key >> 32) as usize % words.len()], 1 << (key >> 58))
}

#[inline(always)]
fn places<const N: usize>(table: &[AtomicU64; N], key: u64) -> &[AtomicU64] {
    &table[(key >> 32) as usize % (N / WAYS) * WAYS..][..WAYS]
}

#[inline(always)]
fn contains<const N: usize>(table: &[AtomicU64; N], key: u64) -> bool {
    places(table, key).iter().any(|place| place.load(Acquire) == key)
}

/// Forgets the oldest of the key's neighbours, which is then only sent again.
fn insert<const N: usize>(table: &[AtomicU64; N], key: u64) {
    let places = places(table, key);
    places[1..]
        .iter()
        .zip(places)
        .rev()
        .for_each(|(older, newer)| older.store(newer.load(Acquire), Release));
    places[0].store(key, Release);
}
