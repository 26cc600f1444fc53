//! Where CPython keeps references, for 64-bit builds with the GIL.
//!
//! Each value is `offsetof` in the versions that `cpython::offsets` names, and the headers are in
//! CPython's `Include/`. Whatever is read through one is checked to be an object of a fitting type.

/// `PyObject.ob_type` and `PyVarObject.ob_size` (`object.h`).
pub const OB_TYPE: u64 = 8;
pub const OB_SIZE: u64 = 16;

#[derive(Clone, Copy)]
pub struct Offsets {
    /// `PyInterpreterState.modules`, and `.imports.modules` from 3.12 (`internal/pycore_interp.h`).
    pub modules: u64,
    /// The heads of the garbage collector's three lists, and of the frozen one, in that struct.
    pub gc_lists: [u64; 4],
    /// `PyThreadState.dict`, `.exc_info` and `.context` (`cpython/pystate.h`).
    pub thread_dict: u64,
    pub thread_exc_info: u64,
    pub thread_context: u64,
    /// `PyThreadState.curexc_value` and `.curexc_traceback`, and `.current_exception` from 3.12.
    pub thread_raised: &'static [u64],
    /// `_PyErr_StackItem.exc_value`, and `.exc_traceback` up to 3.10.
    pub handled: &'static [u64],
    /// `_PyErr_StackItem.previous_item`.
    pub handled_previous: u64,
    /// A frame's `f_globals` and `f_locals`. `python::Layout` names the structs.
    pub frame_globals: u64,
    pub frame_locals_dict: u64,
    /// `_PyInterpreterFrame.f_func`, later `.f_funcobj`. From 3.11.
    pub frame_function: u64,
    /// `PyCodeObject.co_stacksize`, an `int` (`cpython/code.h`).
    pub code_stack_size: u64,
    /// `PyCodeObject.co_varnames`, `.co_cellvars` and `.co_freevars`; `.co_localsplusnames` from 3.11.
    pub code_names: &'static [u64],
    /// `PyGenObject.gi_iframe` and `.gi_frame_state`, from 3.11 (`cpython/genobject.h`).
    pub generator_frame: u64,
    pub generator_state: u64,
    /// Not an offset: `FRAME_EXECUTING`. A lower state is that of a generator that waits.
    pub generator_executing: i8,
    /// `PyGenObject.gi_exc_state`.
    pub generator_handled: u64,
    /// `PyFunctionObject.func_code`, `.func_globals` and `.func_defaults` (`cpython/funcobject.h`).
    /// `func_kwdefaults` and `func_closure` follow the last.
    pub function_code: u64,
    pub function_globals: u64,
    pub function_defaults: u64,
    /// `PyBaseExceptionObject.traceback`, which `context` and `cause` follow (`cpython/pyerrors.h`).
    pub exception_traceback: u64,
    /// `PyHeapTypeObject.ht_cached_keys`, from 3.11 (`cpython/object.h`).
    pub cached_keys: u64,
    /// `PyDictValues.values`, from 3.11 (`internal/pycore_dict.h`).
    pub dict_values: u64,
    /// `PyTupleObject.ob_item` (`cpython/tupleobject.h`).
    pub tuple_items: u64,
}

impl Offsets {
    #[rustfmt::skip]
    pub fn of(minor_version: u8) -> Self {
        let v9 = Self {
            modules: 856, gc_lists: [640, 664, 688, 720],
            thread_dict: 152, thread_exc_info: 144, thread_context: 240, thread_raised: &[96, 104],
            handled: &[8, 16], handled_previous: 24,
            frame_globals: 48, frame_locals_dict: 56,
            frame_function: 0,
            code_stack_size: 32, code_names: &[72, 88, 80],
            generator_frame: 0, generator_state: 0, generator_executing: 0, generator_handled: 64,
            function_code: 16, function_globals: 24, function_defaults: 32,
            exception_traceback: 32, cached_keys: 0, dict_values: 0, tuple_items: 24,
        };
        let v10 = Self {
            generator_handled: 56,
            function_code: 48, function_globals: 16, function_defaults: 56,
            ..v9
        };
        let v11 = Self {
            modules: 888, gc_lists: [672, 696, 720, 752],
            thread_dict: 128, thread_exc_info: 120, thread_context: 224, thread_raised: &[104, 112],
            handled: &[0], handled_previous: 8,
            frame_globals: 8, frame_locals_dict: 24,
            code_stack_size: 68, code_names: &[96],
            generator_frame: 80, generator_state: 75, generator_handled: 48,
            exception_traceback: 40, cached_keys: 872,
            ..v10
        };
        let v12 = Self {
            modules: 944, gc_lists: [136, 160, 184, 216],
            thread_dict: 112, thread_exc_info: 104, thread_context: 208, thread_raised: &[96],
            frame_globals: 24, frame_locals_dict: 40, frame_function: 16,
            code_stack_size: 64,
            generator_frame: 72, generator_state: 67, generator_handled: 40, cached_keys: 880,
            ..v11
        };
        let v13 = Self {
            modules: 7656, gc_lists: [7424, 7448, 7472, 7504],
            thread_dict: 128, thread_exc_info: 120, thread_raised: &[112], dict_values: 8,
            ..v12
        };
        let v14 = Self {
            modules: 7688, gc_lists: [7432, 7456, 7480, 7504], tuple_items: 32,
            ..v13
        };
        let v15 = Self {
            modules: 7592, gc_lists: [7408, 7432, 7456, 7480],
            thread_dict: 152, thread_exc_info: 144, thread_context: 232, thread_raised: &[136],
            generator_executing: 4, cached_keys: 888,
            ..v14
        };
        match minor_version {
            ..=9 => v9,
            10 => v10,
            11 => v11,
            12 => v12,
            13 => v13,
            14 => v14,
            _ => v15,
        }
    }
}
