//! Turns one process's probe records into events. It does no I/O, so plain tests can drive it.

mod calls;
mod contexts;
mod preallocation;
mod sole_context;

use self::calls::Calls;
use self::contexts::Contexts;
use self::preallocation::Preallocations;
use self::sole_context::SoleContext;
use super::probes::{Action, Hook, Probe};
use super::record::Record;
use crate::allocator::{ALLOCATORS, HookDecoder};
use crate::model::{EventKind, Extension, Fact, Library, Visibility};

#[derive(Debug)]
pub struct Decoder {
    calls: Calls,
    contexts: Contexts,
    preallocations: Preallocations,
    sole_context: SoleContext,
    /// A decoder for each allocator, in the order of [`ALLOCATORS`].
    allocators: Vec<Box<dyn HookDecoder>>,
}

impl Default for Decoder {
    fn default() -> Self {
        let allocators = ALLOCATORS.iter().map(|allocator| allocator.new_decoder()).collect();
        let (calls, contexts, preallocations, sole_context) = Default::default();
        Self { calls, contexts, preallocations, sole_context, allocators }
    }
}

impl Decoder {
    /// `late` means that the library was in use before it was probed.
    pub fn library_probed(&mut self, library: Library, late: bool) {
        if library.is_gpu_api() {
            self.contexts.missed_start |= late;
            self.allocators.iter_mut().for_each(|decoder| decoder.on_gpu_api_loaded());
        }
    }

    pub fn on_visibility(&mut self, visibility: &Visibility) {
        self.sole_context.on_visibility(visibility);
    }

    /// Whether [`Hook::SetContext`] can affect what is decoded.
    pub fn needs_context_probe(&self) -> bool {
        self.sole_context.needs_probe()
    }

    /// After lost events, an open call's return may never arrive.
    pub fn forget_open_calls(&mut self) {
        (self.calls, self.preallocations) = Default::default();
    }

    pub fn forget_thread(&mut self, thread: u32) {
        self.calls.forget_thread(thread);
        self.contexts.forget_thread(thread);
        self.preallocations.leave(thread);
        self.allocators.iter_mut().for_each(|decoder| decoder.on_thread_exit(thread));
    }

    pub fn decode(&mut self, record: &Record, probe: &Probe, emit: &mut impl FnMut(EventKind)) {
        let header = record.header();
        if let (Record::Hit(hit), Library::CudaDriver) = (record, probe.library) {
            self.sole_context.on_entry(probe.action, hit);
        }
        match (record, probe.action) {
            (Record::Hit(entry), Action::Call(call)) => self.calls.enter(call, entry),
            (Record::Return(record), Action::Call(call)) => {
                self.contexts.uses_runtime |= probe.library == Library::CudaRuntime;
                self.calls.leave(call, record, &mut self.contexts, &mut |kind| {
                    self.preallocations.filter(header.thread, kind).into_iter().for_each(&mut *emit)
                });
            }
            (Record::Hit(hit), Action::Allocator { allocator, index, .. }) => {
                let decoder = &mut self.allocators[usize::from(allocator)];
                if let Some(kind) = decoder.decode(index.into(), hit) {
                    if let Some(request) = decoder.request(hit, &kind) {
                        emit(request);
                    }
                    emit(kind);
                }
            }
            (Record::Name(name), Action::Allocator { allocator, .. }) => {
                self.allocators[usize::from(allocator)].on_name(name);
            }
            (Record::Hit(hit), Action::Hook(hook)) => match hook {
                Hook::SetContext => self.contexts.set_current(header, hit.arguments[0]),
                Hook::PushContext => self.contexts.push(header, hit.arguments[0]),
                Hook::PopContext => self.contexts.pop(header),
                Hook::PreallocationEnter => self.preallocations.enter(header.thread),
                Hook::PreallocationLeave => self.preallocations.leave(header.thread),
                Hook::Ending(ending) => emit(EventKind::Fact(Box::new(Fact::Ending(ending)))),
                Hook::EmptyCache { takes_pool } if !takes_pool || hit.arguments[1..3] == [0, 0] => {
                    emit(Fact::from(Extension::EmptyCache).into())
                }
                _ => {}
            },
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;
