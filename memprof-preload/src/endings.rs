//! Holds the process at its end, while its objects and its pool are still whole.
//!
//! CPython calls its own functions directly, so the signs are its calls of the C library:
//! - `pymain_repl` reads `PYTHONINSPECT` as soon as the main program is over (`Modules/main.c`);
//! - `_Py_HandleSystemExit` flushes `stdout` before it drops the traceback (`Python/pythonrun.c`);
//! - `_PySignal_Fini` restores the handlers before modules are cleared. This one is for embedders,
//!   and is too late for a heap walk.
//!
//! Under `python -I` or `-E` no variable is read, and the sign is that the program's code is freed.

use core::ffi::{CStr, c_int, c_void};
use core::sync::atomic::Ordering::{Relaxed, Release};

use memprof_common::Hit;
use memprof_common::preload::{Action, hook_index};

use crate::session::{self, Session};
use crate::{python, sys};

/// A fork that is younger, and has used no GPU, is not worth the delay of a last sample.
const MIN_FORK_NANOS: u64 = sys::NANOS_PER_SECOND;

pub fn on_interpreter_call(action: Action, arguments: &[u64; 6]) {
    let (Some(session), Some(interpreter)) = (session::existing(), python::interpreter()) else {
        return;
    };
    let is_inspect = || {
        // SAFETY: `getenv` takes a C string.
        unsafe { CStr::from_ptr(arguments[0] as *const _) == c"PYTHONINSPECT" }
    };
    match action {
        Action::Getenv if is_inspect() && interpreter.is_between_programs() => finalize(session),
        Action::Fflush if interpreter.is_between_programs() => {
            report(session, const { hook_index(Action::UncaughtException) })
        }
        Action::Sigaction | Action::CodeFreed if interpreter.is_finalizing() => finalize(session),
        Action::CodeFreed
            if interpreter.ignores_environment()
                && session.thread_id() == session.pid
                && interpreter.is_between_programs() =>
        {
            finalize(session)
        }
        Action::Kill if is_fatal(session, arguments[0] as c_int, arguments[1] as c_int) => {
            hold_last(session)
        }
        Action::Abort => hold_last(session),
        _ => {}
    }
}

fn is_fatal(session: &Session, target: c_int, signal: c_int) -> bool {
    signal == libc::SIGKILL && (target == 0 || target as u32 == session.pid)
}

fn finalize(session: &Session) {
    if !session.has_finalized.swap(true, Relaxed) {
        report(session, const { hook_index(Action::Finalizing) });
    }
}

fn report(session: &Session, hook: usize) {
    python::IS_ENDING.store(true, Relaxed);
    session.send(&Hit { header: session.header(hook, 0), arguments: [0; 6], python_stack: 0 });
    session.hold();
}

/// A `vfork` child shares the session, and must leave it alone.
fn hold_last(session: &Session) {
    if session.pid != sys::pid() {
        return;
    }
    let is_brief = session.is_fork && sys::now() - session.opened < MIN_FORK_NANOS;
    if !is_brief || session.has_used_gpu.load(Relaxed) {
        session.control().is_exiting.store(1, Release);
        session.hold();
    }
}

/// For `on_exit`, and for `_exit`.
pub extern "C" fn on_exit(code: c_int, _: *mut c_void) {
    let is_root = || session::settings().is_some_and(|it| it.config.root == sys::pid());
    let session = session::existing().or_else(|| is_root().then(session::current)?);
    if let Some(session) = session.filter(|session| session.pid == sys::pid()) {
        session.control().exit_code.store(u32::from(code as u8) + 1, Release);
        hold_last(session);
    }
}
