//! The offsets that differ between CPython versions, for x86-64 builds with the GIL.
//!
//! Each is `offsetof` with `Py_BUILD_CORE` in 3.9.23, 3.10.22, 3.11.17, 3.12.15, 3.13.16, 3.14.8
//! and 3.15.1. [`Layout`] gives the header of each of its fields.

use crate::python::Layout;

/// From 3.11, `Py_Version` holds the version. The other two first appeared in 3.10 and 3.9.
pub const VERSION_SYMBOLS: [&str; 3] = ["Py_Version", "PyAIter_Check", "PyFrame_GetBack"];
/// The minor version's position in `PY_VERSION_HEX` (`Include/patchlevel.h`).
pub const MINOR_VERSION_SHIFT: u32 = 16;
/// `PyTypeObject.tp_basicsize` (`Include/cpython/object.h`, 3.9 to 3.15).
pub const TYPE_TP_BASICSIZE: u64 = 32;
/// `PyTypeObject.tp_dealloc`, in the same header and versions.
pub const TYPE_TP_DEALLOC: u64 = 48;
/// `struct pthread.tid` (glibc's `nptl/descr.h`, as of 2.36). The header before it depends on the CPU.
pub const PTHREAD_TID: u64 = if cfg!(target_arch = "aarch64") { 0xd0 } else { 0x2d0 };

/// The layout of threads, frames, code and strings, and `PyCode_Type.tp_basicsize`. That size is
/// `sizeof(PyCodeObject)` up to 3.10, and the offset of `PyCodeObject.co_code_adaptive` from 3.11.
#[rustfmt::skip]
pub fn layout(minor_version: u8) -> Option<(Layout, u64)> {
    let v9 = Layout {
        minor_version,
        thread_id: 176,            // PyThreadState.thread_id
        thread_frame: 24,          // PyThreadState.frame
        frame_size: 112,           // up to the word that holds f_lasti
        frame_code: 32,            // PyFrameObject.f_code
        frame_previous: 24,        // PyFrameObject.f_back
        frame_instruction: 104,    // PyFrameObject.f_lasti
        code_first_line: 40,       // PyCodeObject.co_firstlineno
        code_file: 104,            // PyCodeObject.co_filename
        code_name: 112,            // PyCodeObject.co_name
        code_line_table: 120,      // PyCodeObject.co_lnotab; co_linetable in 3.10
        ascii_text: 48,            // sizeof(PyASCIIObject)
        wide_text: 72,             // sizeof(PyCompactUnicodeObject)
        ..Layout::default()
    };
    let v10 = Layout {
        frame_instruction: 96,     // PyFrameObject.f_lasti
        ..v9
    };
    let v11 = Layout {
        thread_id: 152,            // PyThreadState.thread_id
        thread_frame: 56,          // PyThreadState.cframe
        c_frame_frame: 8,          // _PyCFrame.current_frame
        frame_size: 72,            // _PyInterpreterFrame.localsplus
        frame_code: 32,            // _PyInterpreterFrame.f_code
        frame_previous: 48,        // _PyInterpreterFrame.previous
        frame_instruction: 56,     // _PyInterpreterFrame.prev_instr; instr_ptr from 3.13
        frame_owner: 69,           // _PyInterpreterFrame.owner
        code_first_line: 72,       // PyCodeObject.co_firstlineno
        code_first_traceable: 168, // PyCodeObject._co_firsttraceable
        code_file: 112,            // PyCodeObject.co_filename
        code_name: 120,            // PyCodeObject.co_name
        code_line_table: 136,      // PyCodeObject.co_linetable
        ..v10
    };
    let v12 = Layout {
        thread_id: 136,            // PyThreadState.thread_id
        c_frame_frame: 0,          // _PyCFrame.current_frame
        frame_code: 0,             // _PyInterpreterFrame.f_code; f_executable from 3.13
        frame_previous: 8,         // _PyInterpreterFrame.previous
        frame_owner: 70,           // _PyInterpreterFrame.owner
        code_first_line: 68,       // PyCodeObject.co_firstlineno
        code_first_traceable: 176, // PyCodeObject._co_firsttraceable
        ascii_text: 40,            // sizeof(PyASCIIObject)
        wide_text: 56,             // sizeof(PyCompactUnicodeObject)
        ..v11
    };
    let v13 = Layout {
        thread_id: 152,            // PyThreadState.thread_id
        thread_frame: 72,          // PyThreadState.current_frame
        code_first_traceable: 184, // PyCodeObject._co_firsttraceable
        ..v12
    };
    let v14 = Layout {
        frame_size: 80,            // _PyInterpreterFrame.localsplus
        frame_owner: 74,           // _PyInterpreterFrame.owner
        code_first_traceable: 192, // PyCodeObject._co_firsttraceable
        ..v13
    };
    let v15 = Layout {
        thread_id: 176,            // PyThreadState.thread_id
        ..v14
    };
    Some(match minor_version {
        9 => (v9, 176),
        10 => (v10, 176),
        11 => (v11, 184),
        12 => (v12, 192),
        13 => (v13, 200),
        14 => (v14, 208),
        15 => (v15, 208),
        _ => return None,
    })
}

/// Offsets into the global state.
///
/// `_PyRuntimeState` is in `Include/internal/pycore_runtime.h`, and `PyInterpreterState` in
/// `pycore_interp.h`. From 3.14 they are in `pycore_runtime_structs.h` and `pycore_interp_structs.h`.
#[derive(Clone, Copy, Debug)]
pub struct RuntimeOffsets {
    /// `_PyRuntimeState._finalizing`.
    pub finalizing: u64,
    /// `_PyRuntimeState.interpreters.main`.
    pub interpreters_main: u64,
    /// `PyInterpreterState.tstate_head`, and `.threads.head` from 3.11.
    pub threads_head: u64,
    /// `PyInterpreterState.gc.collecting`.
    pub gc_collecting: u64,
}

impl RuntimeOffsets {
    #[rustfmt::skip]
    pub fn of(minor_version: u8) -> Self {
        match minor_version {
            ..=10 => Self { finalizing: 16, interpreters_main: 40, threads_head: 8, gc_collecting: 816 },
            11 => Self { finalizing: 24, interpreters_main: 48, threads_head: 16, gc_collecting: 848 },
            12 => Self { finalizing: 24, interpreters_main: 48, threads_head: 72, gc_collecting: 312 },
            13 => Self { finalizing: 608, interpreters_main: 640, threads_head: 7344, gc_collecting: 7600 },
            14 => Self { finalizing: 784, interpreters_main: 816, threads_head: 7344, gc_collecting: 7600 },
            _ => Self { finalizing: 912, interpreters_main: 944, threads_head: 7336, gc_collecting: 7512 },
        }
    }
}
