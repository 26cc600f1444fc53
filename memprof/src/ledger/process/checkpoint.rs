//! One process's part of a checkpoint.

use super::state::{ProbedLibrary, Process, ThreadStack};
use crate::ledger::checkpoint_writer::CheckpointWriter;
use crate::model::{Event, EventKind, Extension, Fact, Nanos, ResumedProcess};

impl Process {
    pub(in crate::ledger) fn checkpoint(&self, time: Nanos, events: &mut Vec<Event>) {
        let out = &mut CheckpointWriter { time, process: self.id, events };
        self.description().for_each(|fact| out.push(fact));
        // These two would place the memory of an unknown GPU, so they follow the memory.
        self.memory.checkpoint(out);
        self.visibility.iter().for_each(|it| out.push(Fact::Visibility(it.clone())));
        self.heap.checkpoint().for_each(|fact| out.push(fact));
        self.usage.last_samples().for_each(|sample| out.push(EventKind::Sample(sample)));
        self.teardown.checkpoint(&self.usage, out);
        out.push(Fact::from(Extension::Resumed(ResumedProcess {
            devices: self.memory.resumed_devices(),
            finalizing_thread: self.teardown.waiting_thread(),
        })));
        let deferred = self.fork_filter.iter().flat_map(|filter| filter.deferred());
        deferred.for_each(|event| out.push_deferred(event));
    }

    fn description(&self) -> impl Iterator<Item = Fact> {
        let library = |ProbedLibrary { library, path, late }| Fact::Library { library, path, late };
        let thread = |ThreadStack { id, name, stack }: &ThreadStack| Fact::Thread {
            id: *id,
            name: name.clone(),
            stack: *stack,
        };
        let allocator = Fact::Allocator {
            framework: self.framework,
            obstacle: self.obstacle,
            may_be_copy: self.fork_filter.is_some(),
        };
        let process = Fact::Process { parent: self.parent, command: self.command.clone() };
        [process, Fact::Identity(Box::new(self.identity.clone())), allocator]
            .into_iter()
            .chain(self.read_failure.map(|cause| Extension::AllocatorUnreadable(cause).into()))
            .chain(self.libraries.iter().cloned().map(library))
            .chain(self.allocator_config.checkpoint().map(Fact::from))
            .chain(self.notes.iter().map(|text| Fact::Note { text: text.clone() }))
            .chain(self.threads.iter().map(thread))
            .chain(self.orphan.map(|idle_since| Fact::Orphan { is_idle: idle_since.is_some() }))
    }
}
