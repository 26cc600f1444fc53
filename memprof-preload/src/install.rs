//! Notices the libraries that matter as they load, and redirects their pointers to the stubs.

use core::ffi::{c_int, c_void};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use core::{mem, ptr};

use memprof_common::offsets::TYPE_TP_DEALLOC;
use memprof_common::preload::{
    Action, CONFIG_VARIABLE, Config, Ebpf, Group, HOOKS, Hook, PROBED_LIBRARIES, Place, hook_index,
    matches,
};

use crate::elf::{self, Import, Object};
use crate::session::{self, Settings};
use crate::{endings, python, ranges, slots, symtab, sys};

const TORCH_LIBRARIES: [&str; 4] = ["libc10", "libc10_cuda", "libc10_hip", "libtorch_cpu"];
const DRIVER_LIBRARIES: [&str; 2] = ["libcuda", "libamdhip64"];
const ALLOCATOR_LIBRARIES: [&str; 2] = ["libc10_cuda", "libc10_hip"];

/// The linker's count of loads, when the objects were last looked at.
static LOADS: AtomicU64 = AtomicU64::new(0);
/// `memprof_on_load` of a later copy of this library. A job that memprof runs can also use its
/// Python package.
static OTHER_COPY: AtomicUsize = AtomicUsize::new(0);
/// The objects that have been hooked. A `dlopen` that fails counts as loads too, so the last objects
/// may include older ones, and a second hook would report each call twice.
static HOOKED: [AtomicUsize; 512] = [const { AtomicUsize::new(0) }; _];
static HAS_TORCH: AtomicBool = AtomicBool::new(false);
static HAS_INTERPRETER: AtomicBool = AtomicBool::new(false);
static HAS_FORK_HANDLER: AtomicBool = AtomicBool::new(false);
static HAS_EXIT_HANDLER: AtomicBool = AtomicBool::new(false);

pub fn on_load() {
    let Some(settings) = session::settings().or_else(configure_from_environment) else { return };
    if hook_new_objects(settings) {
        session::current().inspect(|session| session.announce());
    }
    // SAFETY: it is 0, or a function of this type.
    let other_copy: Option<extern "C" fn()> = unsafe { mem::transmute(OTHER_COPY.load(Relaxed)) };
    other_copy.inspect(|on_load| on_load());
}

/// The variable is for the copy that is preloaded, and not for one that the Python package loads.
fn configure_from_environment() -> Option<&'static Settings> {
    let config: Config = sys::variable(CONFIG_VARIABLE)?.to_str().ok()?.parse().ok()?;
    elf::find(b"memprof_on_load").filter(|(object, _)| object.is_own())?;
    if config.root == sys::pid() {
        watch_exit();
    }
    session::configure(config)
}

pub fn attach(config: Config) -> bool {
    let Some(settings) = session::configure(config) else { return false };
    hook_new_objects(settings);
    describe_interpreter(settings);
    if let Some(session) = HAS_TORCH.load(Relaxed).then(session::current).flatten() {
        session.control().is_late.store(1, Relaxed);
        session.announce();
    }
    true
}

/// Returns whether the collector has anything to do about them.
fn hook_new_objects(settings: &Settings) -> bool {
    let (config, loads) = (&settings.config, elf::loads());
    let (mut is_news, mut has_python) = (false, false);
    let count @ 1.. = loads.saturating_sub(LOADS.swap(loads, Relaxed)) else { return false };
    elf::each_of_last(count, |object| {
        if !object.is_own() && object.address_of(b"memprof_on_load").is_some() {
            OTHER_COPY.store(elf::find_next(b"memprof_on_load").unwrap_or(0), Relaxed);
        }
        has_python |= object.address_of(b"PyCode_Type").is_some();
        let is_torch = is_among(&TORCH_LIBRARIES, object.stem());
        let is_probed = config.ebpf != Ebpf::Nothing && is_among(&PROBED_LIBRARIES, object.stem());
        let uses_torch = is_torch || object.needed().any(|it| is_among(&TORCH_LIBRARIES, it));
        if !(uses_torch || is_probed) || !is_new(object) {
            return;
        }
        is_news = true;
        HAS_TORCH.fetch_or(is_torch, Relaxed);
        if uses_torch {
            hook_imports(object, Place::TorchImport, config);
        }
        if is_among(&DRIVER_LIBRARIES, object.stem()) {
            hook_imports(object, Place::DriverImport, config);
        }
        if is_among(&ALLOCATOR_LIBRARIES, object.stem()) {
            hook_imports(object, Place::AllocatorImport, config);
            hook_methods(object, config);
        }
    });
    if is_news {
        watch_forks();
        watch_exit();
    }
    // A program may link to PyTorch, and load Python later.
    let may_have_python = is_news || has_python && HAS_FORK_HANDLER.load(Relaxed);
    if may_have_python && !HAS_INTERPRETER.load(Relaxed) && hook_interpreter(config) {
        describe_interpreter(settings);
        is_news = true;
    }
    is_news
}

fn is_among(stems: &[&str], stem: &[u8]) -> bool {
    stems.iter().any(|it| it.as_bytes() == stem)
}

fn is_new(object: &Object) -> bool {
    let key = object.segments.as_ptr() as usize;
    let mut outcomes = HOOKED.iter().map(|place| place.compare_exchange(0, key, Relaxed, Relaxed));
    outcomes.find(|it| it.is_ok() || *it == Err(key)).is_some_and(|it| it.is_ok())
}

/// A hook that a probe reports is still needed if it holds the job, or lets a fork get its probes.
fn wanted(place: Place, config: &Config) -> impl Iterator<Item = (usize, &'static Hook)> {
    HOOKS.iter().enumerate().filter(move |(_, hook)| {
        let is_at_level = config.traces_tensors || hook.group != Group::Tensor;
        let is_lookup = matches!(hook.action, Action::Dlsym | Action::DriverEntryPoint);
        hook.place == place
            && is_at_level
            && (config.reports(hook.group) || config.holds && !is_lookup)
    })
}

fn hook_imports(object: &Object, place: Place, config: &Config) {
    let (mut hooks, mut count) = ([(0, ""); HOOKS.len()], 0);
    for (index, hook) in wanted(place, config) {
        (hooks[count], count) = ((index, hook.symbol), count + 1);
    }
    for import in object.imports() {
        if let Some(&(hook, _)) =
            hooks[..count].iter().find(|(_, symbol)| matches(symbol, import.name.to_bytes()))
        {
            let original = target(object, &import, HOOKS[hook].action).unwrap_or(0);
            slots::install(hook, original, |stub| object.overwrite(import.pointer, stub));
        }
    }
}

/// The function that an import leads to, or would after its first call.
fn target(object: &Object, import: &Import, action: Action) -> Option<usize> {
    let (value, name) = (import.pointer.load(Acquire), import.name.to_bytes());
    if !import.may_be_lazy || !object.contains(value) || object.address_of(name) == Some(value) {
        return Some(value);
    }
    let (mut first, mut count) = (None, 0);
    elf::each_of_last(u64::MAX, |other| {
        let address = other.address_of(name);
        (first, count) = (first.or(address), count + usize::from(address.is_some()));
    });
    // Of two GPU runtimes, the symbol's version would decide.
    first.filter(|_| count == 1 || action != Action::Call && action != Action::Init)
}

fn hook_methods(object: &Object, config: &Config) {
    symtab::each(object, |name, value| {
        if let Some((hook, _)) =
            wanted(Place::AllocatorMethod, config).find(|(_, it)| matches(it.symbol, name))
        {
            for pointer in object.pointers_to(value) {
                slots::install(hook, pointer.load(Acquire), |stub| object.overwrite(pointer, stub));
            }
        }
    });
}

fn hook_interpreter(config: &Config) -> bool {
    let Some((object, interpreter)) = python::find().zip(python::interpreter()) else {
        return false;
    };
    // SAFETY: this is a field of a static type object, which is writable.
    let dealloc =
        unsafe { AtomicUsize::from_ptr((interpreter.code_type + TYPE_TP_DEALLOC) as *mut _) };
    slots::install(const { hook_index(Action::CodeFreed) }, dealloc.load(Acquire), |stub| {
        dealloc.store(stub, Release);
        true
    });
    hook_imports(&object, Place::InterpreterImport, config);
    HAS_INTERPRETER.store(true, Relaxed);
    true
}

fn describe_interpreter(settings: &Settings) {
    if let Some(it) = python::interpreter() {
        let words = [it.layout.minor_version.into(), it.code_type, it.runtime];
        settings.interpreter.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
    }
}

fn watch_forks() {
    type Handler = Option<extern "C" fn()>;
    extern "C" fn in_child() {
        session::on_fork();
        ranges::forget_all();
        // PyTorch's hooks hold a fork when it first needs probes. Other jobs give no such sign.
        if !HAS_TORCH.load(Relaxed) {
            session::current().inspect(|session| session.announce());
        }
    }
    if HAS_FORK_HANDLER.swap(true, Relaxed) {
        return;
    }
    // The first is glibc's, and takes one more argument. The second is musl's.
    if let Some((_, register)) =
        elf::find(b"__register_atfork").or_else(|| elf::find(b"pthread_atfork"))
    {
        // SAFETY: that is the function's type.
        let register = unsafe {
            mem::transmute::<usize, extern "C" fn(Handler, Handler, Handler, usize) -> c_int>(
                register,
            )
        };
        register(None, None, Some(in_child), 0);
    }
}

fn watch_exit() {
    type OnExit = extern "C" fn(extern "C" fn(c_int, *mut c_void), *mut c_void) -> c_int;
    if !HAS_EXIT_HANDLER.swap(true, Relaxed)
        && let Some((_, on_exit)) = elf::find(b"on_exit")
    {
        // SAFETY: that is the function's type.
        unsafe { mem::transmute::<usize, OnExit>(on_exit)(endings::on_exit, ptr::null_mut()) };
    }
}
