//! Turns one process's probe records into events. It does no I/O, so plain tests can drive it.

mod calls;
mod contexts;
mod frameworks;

use self::calls::Calls;
use self::contexts::Contexts;
use self::frameworks::Frameworks;
use super::kernel::Record;
use super::probes::{Action, Hook, PROBES};
use crate::model::{EventKind, Fact, Library};

#[derive(Debug, Default)]
pub struct Decoder {
    calls: Calls,
    contexts: Contexts,
    frameworks: Frameworks,
}

impl Decoder {
    /// `late` says that the library was in use before it was probed.
    pub fn library_probed(&mut self, library: Library, late: bool) {
        if library.is_gpu_api() {
            self.contexts.missed_start |= late;
            self.frameworks.has_gpu_api = true;
        }
    }

    /// After a loss, a call's end may never be seen.
    pub fn forget_open_calls(&mut self) {
        self.calls = Calls::default();
    }

    pub fn forget_thread(&mut self, thread: u32) {
        self.calls.forget_thread(thread);
        self.contexts.forget_thread(thread);
        self.frameworks.forget_thread(thread);
    }

    pub fn decode(&mut self, record: &Record, emit: &mut impl FnMut(EventKind)) {
        let header = record.header();
        let Some(probe) = PROBES.get(usize::from(header.cookie.probe())) else { return };
        match (record, probe.action) {
            (Record::Hit(entry), Action::Call(call)) => self.calls.enter(call, entry),
            (Record::Return(record), Action::Call(call)) => {
                self.contexts.uses_runtime |= probe.library == Library::CudaRuntime;
                self.calls.leave(call, record, &mut self.contexts, emit);
            }
            (Record::Name(name), _) if probe.library == Library::Xla => {
                self.frameworks.name_allocator(name)
            }
            (Record::Hit(hit), Action::Hook(hook)) => match hook {
                Hook::SetContext => self.contexts.set_current(header, hit.arguments[0]),
                Hook::PushContext => self.contexts.push(header, hit.arguments[0]),
                Hook::PopContext => self.contexts.pop(header),
                Hook::Ending(ending) => emit(EventKind::Fact(Box::new(Fact::Ending(ending)))),
                _ => self.frameworks.decode(hook, hit).into_iter().for_each(emit),
            },
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;
