//! Says who a process is. Most processes on a node never touch an allocator, so what is known of
//! one is kept back until it does.

use crate::host::process;
use crate::model::{Event, Fact, Nanos, ProcessId};

pub struct PendingProcessInfo {
    id: ProcessId,
    parent: Option<u32>,
    command: Vec<String>,
    /// An exec is reported a moment before its arguments can be read.
    is_command_pending: bool,
    unsent: Option<Vec<Fact>>,
}

impl PendingProcessInfo {
    pub fn new(id: ProcessId, parent: Option<u32>, command: Vec<String>) -> Self {
        Self {
            id,
            parent,
            is_command_pending: command.is_empty(),
            command,
            unsent: Some(Vec::new()),
        }
    }

    pub fn command(&self) -> &[String] {
        &self.command
    }

    pub fn is_announced(&self) -> bool {
        self.unsent.is_none()
    }

    /// memprof itself says who the processes are that the user named.
    pub fn mark_announced(&mut self) {
        self.unsent = None;
    }

    pub fn announce(&mut self, time: Nanos, events: &mut Vec<Event>) {
        if let Some(unsent) = self.unsent.take() {
            events.extend(
                [self.process_fact()]
                    .into_iter()
                    .chain(unsent)
                    .map(|fact| Event::fact(time, self.id, fact)),
            );
        }
    }

    pub fn emit(&mut self, time: Nanos, fact: Fact, events: &mut Vec<Event>) {
        match &mut self.unsent {
            Some(unsent) => unsent.push(fact),
            None => events.push(Event::fact(time, self.id, fact)),
        }
    }

    /// It became another program. `name` stands in for a command that can no longer be read.
    pub fn on_exec(&mut self, time: Nanos, name: String, events: &mut Vec<Event>) {
        (self.command, self.is_command_pending) = (vec![name], true);
        match &mut self.unsent {
            Some(unsent) => unsent.clear(),
            None => events.extend(
                [Fact::Exec, self.process_fact()].map(|fact| Event::fact(time, self.id, fact)),
            ),
        }
        self.read_command(time, events);
    }

    pub fn read_command(&mut self, time: Nanos, events: &mut Vec<Event>) {
        let command =
            if self.is_command_pending { process::command(self.id.pid()) } else { return };
        if !command.is_empty() {
            (self.command, self.is_command_pending) = (command, false);
            if self.is_announced() {
                events.push(Event::fact(time, self.id, self.process_fact()));
            }
        }
    }

    fn process_fact(&self) -> Fact {
        Fact::Process { parent: self.parent, command: self.command.clone() }
    }
}
