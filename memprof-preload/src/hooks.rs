//! What happens at a hooked function's entry and return.

use core::ffi::CStr;
use core::sync::atomic::Ordering::Relaxed;

use memprof_common::block::is_gpu_allocation;
use memprof_common::preload::{Action, Group, HOOKS, Hook, hook_index};
use memprof_common::{ExtraRead, Flags, Header, Hit, Name, Return, StringArgument, StringType};

use crate::arch::{Frame, Resume};
use crate::memory::{Trusted, copy_text, word};
use crate::session::{self, Session};
use crate::{block, endings, lookups, native, python, ranges, slots, sys};

crate::arch::stubs!(enter, leave);

extern "C" fn enter(frame: &mut Frame) -> Resume {
    // The caches are cold at each of a step's allocations, so these get code of their own.
    let original = match slots::get(frame.slot) {
        (0, original) => enter_block::<0>(frame, original),
        (1, original) => enter_block::<1>(frame, original),
        (2, original) => enter_block::<2>(frame, original),
        (index, original) => {
            return Resume { original, returns: enter_rare(frame, index, original).into() };
        }
    };
    Resume { original, returns: 0 }
}

/// Returns `original`.
#[inline(never)]
fn enter_block<const HOOK: usize>(frame: &Frame, original: usize) -> usize {
    const { assert!(matches!((HOOKS[HOOK].group, HOOKS[HOOK].action), (Group::Tensor, Action::Enter))) };
    match session::current() {
        Some(session) if session.reports_tensors => report(session, frame, HOOK, original),
        session => session.into_iter().for_each(await_probes),
    }
    original
}

/// Returns whether the hook needs the function's return.
#[inline(never)]
fn enter_rare(frame: &mut Frame, index: usize, original: usize) -> bool {
    if matches!(HOOKS[index].action, Action::RangeEnter | Action::BackwardEnter) {
        frame.prepend_result_address();
    }
    let (hook, [first, second, ..]) = (&HOOKS[index], frame.arguments);
    match hook.action {
        Action::Dlsym => {
            return lookups::is_real_handle(first) && lookups::hook_for(second).is_some();
        }
        Action::DriverEntryPoint => return lookups::hook_for(first).is_some(),
        Action::DriverGetenv => {
            on_driver_getenv(first);
            return false;
        }
        Action::RangeExit if !ranges::close(first) => return false,
        Action::CodeFreed => {
            session::existing().into_iter().for_each(|it| python::on_code_freed(it, first))
        }
        _ => {}
    }
    if hook.group == Group::Process {
        endings::on_interpreter_call(hook.action, &frame.arguments);
        return false;
    }
    let Some(session) = session::current() else { return false };
    let (is_reported, holds) =
        (session.config().reports(hook.group), hook.flags.contains(Flags::HOLD));
    if !is_reported || hook.group == Group::Driver {
        await_probes(session);
    }
    let is_first_use = hook.group == Group::Driver && !session.has_used_gpu.swap(true, Relaxed);
    // The last limit must be read before this call replaces it. An OOM is held once it is reported.
    if holds && hook.group == Group::Pool {
        session.hold();
    }
    match hook.action {
        Action::Init if is_first_use => {
            report(session, frame, index, original);
            session.hold();
            false
        }
        Action::Init => false,
        _ if !is_reported => holds && hook.group == Group::Oom,
        Action::Call => {
            let mut hit = Hit {
                header: session.header(index, original),
                arguments: frame.arguments,
                python_stack: 0,
            };
            hit.arguments[5] = frame.stack_pointer();
            if hook.flags.contains(Flags::PYTHON_STACK) {
                hit.python_stack = python::stack(session, &hit.header);
                native::send_stack(session, frame, &hit.header);
            }
            session.send(frame.entry.write(hit));
            true
        }
        // A range is reported once its object exists.
        Action::RangeEnter => true,
        action => {
            report(session, frame, index, original);
            action == Action::BackwardEnter || holds && hook.group == Group::Oom
        }
    }
}

extern "C" fn leave(frame: &mut Frame) {
    let (index, original) = slots::get(frame.slot);
    let (hook, [first, second, ..]) = (&HOOKS[index], frame.arguments);
    match (hook.action, session::existing()) {
        (Action::Dlsym, _) => lookups::redirect(second, frame.result()),
        (Action::DriverEntryPoint, _) if *frame.result() as u32 == 0 => {
            // SAFETY: the call has just stored the function there.
            lookups::redirect(first, unsafe { &mut *(second as *mut u64) })
        }
        (Action::Call, Some(session)) => report_return(session, frame, hook),
        // The result is an `intrusive_ptr`, which is returned through the first argument.
        (Action::RangeEnter, Some(session)) if ranges::open(word(&Trusted, first)) => {
            report(session, frame, index, original)
        }
        (Action::BackwardEnter, Some(session)) => {
            report(session, frame, const { hook_index(Action::BackwardLeave) }, original)
        }
        (Action::Enter, Some(session)) => session.hold(),
        _ => {}
    }
}

/// Reports an empty range of an optimizer's step. As PyTorch loads, its dispatcher copies the pointer
/// to the function that opens ranges, so a hook that is installed later never sees the real ones.
pub fn end_step() {
    const NAME: &[u8] = b"Optimizer.step\0";
    let misses_ranges =
        |it: &&Session| it.reports_tensors && it.control().is_late.load(Relaxed) != 0;
    let Some(session) = session::current().filter(misses_ranges) else { return };
    let hit = |index| Hit { header: session.header(index, 0), arguments: [0; _], python_stack: 0 };
    let entry = hit(const { hook_index(Action::RangeEnter) });
    session.send_with(|name: &mut Name| {
        (name.header, name.object) = (entry.header, 0);
        name.behind_first_word[..NAME.len()].copy_from_slice(NAME);
    });
    session.send(&entry);
    session.send(&hit(const { hook_index(Action::RangeExit) }));
}

/// The driver reads this variable as it starts, whichever library has called it.
fn on_driver_getenv(name: u64) {
    // SAFETY: `getenv` takes a C string.
    let is_start = unsafe { CStr::from_ptr(name as *const _) } == c"CUDA_VISIBLE_DEVICES";
    if let Some(session) = is_start.then(session::current).flatten() {
        await_probes(session);
        if !session.has_used_gpu.swap(true, Relaxed) {
            session.hold();
        }
    }
}

/// A fork has no probes, and is unknown to the collector, until it asks.
fn await_probes(session: &Session) {
    if !session.has_announced.load(Relaxed) {
        session.announce();
    }
}

#[inline(always)]
fn report(session: &Session, frame: &Frame, index: usize, original: usize) {
    let mut hit = Hit {
        header: session.header(index, original),
        arguments: frame.arguments,
        python_stack: 0,
    };
    let cookie = hit.header.cookie;
    if cookie.has(Flags::TEXT_ARGUMENT.with(Flags::STRING_ARGUMENT)) {
        send_text(session, frame, &hit.header);
    }
    if cookie.has(Flags::BLOCK_REQUEST) && is_gpu_allocation(&hit.arguments) {
        block::add_request(frame, hit.header.time, &mut hit.arguments);
    }
    if cookie.wants_python_stack(&hit.arguments) {
        hit.python_stack = python::stack(session, &hit.header);
    } else if cookie.has(Flags::PYTHON_STACK)
        && python::interpreter().is_some_and(|it| it.is_collecting())
    {
        hit.python_stack = Hit::IN_COLLECTION;
    }
    if cookie.has(Flags::NATIVE_STACK) {
        native::send_stack(session, frame, &hit.header);
    }
    session.send(&hit);
}

fn report_return(session: &Session, frame: &mut Frame, hook: &Hook) {
    // SAFETY: the entry has stored it.
    let entry = unsafe { frame.entry.assume_init() };
    let status = u64::from(*frame.result() as u32);
    let mut record = Return { entry, time: sys::now(), status, result: 0, extra: 0 };
    if status == 0 && hook.flags.contains(Flags::READ_RESULT) {
        record.result = word(&Trusted, frame.arguments[0]);
    }
    if status == 0 && hook.flags.contains(Flags::EXTRA_READ) {
        let ExtraRead { argument, offset } = ExtraRead::from_parameter(hook.parameter);
        record.extra = word(&Trusted, frame.arguments[usize::from(argument)] + u64::from(offset));
    }
    session.send(&record);
}

/// The second argument is the text. In both ABIs of libstdc++, a string's first word points to it.
#[inline(never)]
fn send_text(session: &Session, frame: &Frame, header: &Header) {
    let (argument, cookie) = (frame.arguments[1], header.cookie);
    let is =
        |kind: StringType| cookie.has(Flags::STRING_ARGUMENT) && cookie.parameter() == kind as u16;
    let text = match argument {
        _ if argument == 0 || is(StringType::Pointer) => argument,
        _ if is(StringType::Optional)
            && word(&Trusted, argument + StringType::OPTIONAL_ENGAGED) as u8 == 0 =>
        {
            0
        }
        _ => word(&Trusted, argument),
    };
    // Under libc++ that word is something else.
    let copy = |into: &mut [u8]| {
        // SAFETY: the argument is a string, which ends with a zero.
        sys::is_readable(text & !7).then(|| unsafe { copy_text(text, into) })
    };
    if cookie.has(Flags::TEXT_ARGUMENT) {
        session.send_with(|name: &mut Name| {
            (name.header, name.object) = (*header, argument);
            copy(&mut name.behind_first_word);
        });
    } else {
        session.send_with(|record: &mut StringArgument| {
            (record.header, record.return_address) =
                (*header, word(&Trusted, frame.stack_pointer()));
            record.size =
                if text == 0 { 0 } else { copy(&mut record.bytes).map_or(-1, |size| size as i64) };
        });
    }
}
