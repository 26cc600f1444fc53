//! Buffers a process's facts until it uses an allocator. Most processes on a node never do, and
//! so stay out of the trace.

use crate::host::process;
use crate::model::{Event, Fact, Nanos, ProcessId};

pub struct PendingProcessInfo {
    id: ProcessId,
    parent: Option<u32>,
    command: Vec<String>,
    /// An exec is reported a moment before its arguments can be read.
    is_command_pending: bool,
    /// `None` once the process has been announced.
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

    /// Without eBPF no exec is reported, and the new program may end before it is next sampled.
    pub fn refresh_command(&mut self, time: Nanos, events: &mut Vec<Event>) {
        let command = process::command(self.id.pid());
        if !command.is_empty() {
            (self.command, self.is_command_pending) = (command, false);
            if self.is_announced() {
                events.push(Event::fact(time, self.id, self.process_fact()));
            }
        }
    }

    pub fn set_parent(&mut self, parent: u32) {
        self.parent = Some(parent);
    }

    pub fn is_announced(&self) -> bool {
        self.unsent.is_none()
    }

    /// Skips the announcement. memprof itself describes the processes that the user named.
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

    /// `name` is the new program's, if known. It stands in for a command line that cannot be read.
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
        if self.is_command_pending {
            self.refresh_command(time, events);
        }
    }

    fn process_fact(&self) -> Fact {
        Fact::Process { parent: self.parent, command: self.command.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Linux never assigns this PID, so its command line cannot be read.
    const PID: u32 = 0;

    fn info() -> PendingProcessInfo {
        PendingProcessInfo::new(ProcessId::new(PID, 5), Some(1), vec!["bash".into()])
    }

    fn process(name: &str) -> Fact {
        Fact::Process { parent: Some(1), command: vec![name.into()] }
    }

    fn facts(events: &[Event]) -> Vec<(Nanos, Fact)> {
        events.iter().map(|event| (event.time, event.as_fact().unwrap().clone())).collect()
    }

    #[test]
    fn facts_wait_for_the_one_announcement() {
        let (mut info, mut events) = (info(), Vec::new());
        let note = Fact::Note { text: "stripped".into() };
        info.emit(10, note.clone(), &mut events);
        assert_eq!(events, []);
        info.announce(20, &mut events);
        info.announce(30, &mut events);
        info.emit(40, Fact::Exited, &mut events);
        assert_eq!(facts(&events), [(20, process("bash")), (20, note), (40, Fact::Exited)]);
    }

    #[test]
    fn an_exec_is_recorded_only_after_the_announcement() {
        let (mut info, mut events) = (info(), Vec::new());
        info.emit(10, Fact::Note { text: "about bash".into() }, &mut events);
        info.on_exec(20, "python".into(), &mut events);
        info.announce(30, &mut events);
        info.on_exec(40, "ls".into(), &mut events);
        assert_eq!(
            facts(&events),
            [(30, process("python")), (40, Fact::Exec), (40, process("ls"))]
        );
    }
}
