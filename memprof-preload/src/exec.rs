//! Wraps the C library's ways out of a program.
//!
//! A process that has entered a container, or become another user, may not reach this library's
//! file. The dynamic linker would then print an error for each program, so an `exec` takes the file
//! out of `LD_PRELOAD` first. It may run in a `vfork` child, so it changes nothing but its own stack.

use core::ffi::{CStr, c_char, c_int};
use core::ops::ControlFlow;
use core::{mem, ptr};

use crate::once::Once;
use crate::{elf, endings, sys};

type Strings = *const *const c_char;
type Exec = unsafe extern "C" fn(*const c_char, Strings, Strings) -> c_int;

const VARIABLE: &[u8] = b"LD_PRELOAD=";
const MAX_VARIABLES: usize = 2048;
const MAX_VALUE_BYTES: usize = 4096;

static ORIGINALS: Once<Originals> = Once::new();

struct Originals {
    path: &'static CStr,
    execve: Option<usize>,
    execvpe: Option<usize>,
    exit: Option<usize>,
}

unsafe extern "C" {
    static environ: Strings;
}

/// A lookup takes the linker's lock, which a forked child may never get. So it is done at the start.
pub fn find_originals() {
    let own = |it: &elf::Object| {
        if it.is_own() { ControlFlow::Break(it.path) } else { ControlFlow::Continue(()) }
    };
    let [execve, execvpe, exit] = [&b"execve"[..], b"execvpe", b"_exit"].map(elf::find_next);
    ORIGINALS.set(Originals {
        path: elf::try_each(own).unwrap_or_default(),
        execve,
        execvpe,
        exit,
    });
}

/// Another library's constructor may run before this one's.
fn originals() -> Option<&'static Originals> {
    ORIGINALS.get().or_else(|| (find_originals(), ORIGINALS.get()).1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _exit(code: c_int) -> ! {
    endings::on_exit(code, ptr::null_mut());
    // SAFETY: the address is another `_exit`, and the system call takes a number.
    unsafe {
        if let Some(exit) = originals().and_then(|it| it.exit) {
            mem::transmute::<usize, extern "C" fn(c_int) -> !>(exit)(code)
        }
        loop {
            libc::syscall(libc::SYS_exit_group, code);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(path: *const c_char, arguments: Strings, variables: Strings) -> c_int {
    // SAFETY: the caller passes what the original takes.
    unsafe { exec(|it| it.execve, path, arguments, variables) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvpe(file: *const c_char, arguments: Strings, variables: Strings) -> c_int {
    // SAFETY: likewise.
    unsafe { exec(|it| it.execvpe, file, arguments, variables) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: likewise.
    unsafe { exec(|it| it.execve, path, arguments, environ) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: likewise.
    unsafe { exec(|it| it.execvpe, file, arguments, environ) }
}

/// # Safety
///
/// The arguments are valid for `execve`.
unsafe fn exec(
    pick: fn(&Originals) -> Option<usize>,
    path: *const c_char,
    arguments: Strings,
    variables: Strings,
) -> c_int {
    // SAFETY: the caller guarantees it, and the address is that of a function of this type.
    unsafe {
        let Some((own, original)) = originals().and_then(|it| Some((it.path, pick(it)?))) else {
            return libc::syscall(libc::SYS_execve, path, arguments, variables) as c_int;
        };
        let exec = |variables| mem::transmute::<usize, Exec>(original)(path, arguments, variables);
        let is_visible =
            || libc::syscall(libc::SYS_faccessat, libc::AT_FDCWD, own.as_ptr(), libc::R_OK) == 0;
        if variables.is_null() || sys::keeping_errno(is_visible) {
            return exec(variables);
        }
        without_library(own.to_bytes(), variables, &exec).unwrap_or_else(|| exec(variables))
    }
}

/// Calls `exec` with a copy of `variables` that does not preload `own`. `None` if that is too large.
///
/// # Safety
///
/// `variables` is C strings, and ends with null.
#[cold]
#[inline(never)]
unsafe fn without_library(
    own: &[u8],
    variables: Strings,
    exec: &dyn Fn(Strings) -> c_int,
) -> Option<c_int> {
    let (mut copy, mut value) = ([ptr::null(); MAX_VARIABLES + 1], [0_u8; MAX_VALUE_BYTES + 1]);
    let (mut count, mut length) = (0, 0);
    // SAFETY: the caller guarantees it.
    for entry in (0..).map(|index| unsafe { *variables.add(index) }).take_while(|it| !it.is_null())
    {
        // SAFETY: likewise.
        let libraries = unsafe { CStr::from_ptr(entry) }.to_bytes().strip_prefix(VARIABLE);
        let mut kept = entry;
        if let Some(libraries) = libraries.filter(|_| length == 0) {
            for library in libraries
                .split(|byte| b": ".contains(byte))
                .filter(|&it| it != own && !it.is_empty())
            {
                for part in [if length == 0 { VARIABLE } else { b":" }, library] {
                    value[..MAX_VALUE_BYTES]
                        .get_mut(length..length + part.len())?
                        .copy_from_slice(part);
                    length += part.len();
                }
            }
            if length == 0 {
                continue;
            }
            kept = value.as_ptr().cast();
        }
        *copy[..MAX_VARIABLES].get_mut(count)? = kept;
        count += 1;
    }
    Some(exec(copy.as_ptr()))
}
