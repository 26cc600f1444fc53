//! One traced process: its libraries, its decoder, and what has been said of it.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::attachments::{Attachments, FileVersion};
use super::visibility;
use crate::capture::clock::monotonic;
use crate::capture::decode::Decoder;
use crate::capture::kernel::Record;
use crate::capture::probes::{Action, Hook, PROBES, library_at};
use crate::host::{self, MappedFile, process};
use crate::model::{Device, Event, EventKind, Fact, Library, Nanos, ProcessId, Vendor};

/// Which libraries to probe, and for whom.
#[derive(Clone, Copy)]
pub struct Coverage {
    pub whole_node: bool,
    pub hold: bool,
}

pub struct Traced {
    pub id: ProcessId,
    pub decoder: Decoder,
    /// Its main thread has exited.
    pub is_leaving: bool,
    /// When its mappings were last read.
    pub scanned: u64,
    parent: Option<u32>,
    command: Vec<String>,
    /// An exec is reported a moment before its arguments can be read.
    awaits_command: bool,
    /// What is known of a process is kept back until it has to do with an allocator.
    unsent: Option<Vec<Fact>>,
    files: Vec<FileVersion>,
    libraries: BTreeSet<Library>,
    knows_visibility: bool,
    /// The attachment heard first at each address. Containers of one image show one inode as
    /// several files, and then each hit comes once for each.
    attachments: FxHashMap<u64, u32>,
}

impl Traced {
    pub fn new(id: ProcessId, parent: Option<u32>, command: Vec<String>) -> Self {
        Self {
            id,
            decoder: Decoder::default(),
            is_leaving: false,
            scanned: 0,
            parent,
            awaits_command: command.is_empty(),
            command,
            unsent: Some(Vec::new()),
            files: Vec::new(),
            libraries: BTreeSet::new(),
            knows_visibility: false,
            attachments: FxHashMap::default(),
        }
    }

    pub fn command(&self) -> &[String] {
        &self.command
    }

    pub fn is_announced(&self) -> bool {
        self.unsent.is_none()
    }

    /// memprof itself says who the processes are that the user named.
    pub fn introduced_elsewhere(&mut self) {
        self.unsent = None;
    }

    fn announce(&mut self, time: Nanos, events: &mut Vec<Event>) {
        if let Some(unsent) = self.unsent.take() {
            let identity = self.identity();
            events.extend(
                [identity].into_iter().chain(unsent).map(|fact| Event::fact(time, self.id, fact)),
            );
        }
    }

    pub fn tell(&mut self, time: Nanos, fact: Fact, events: &mut Vec<Event>) {
        if matches!(fact, Fact::Note { .. }) {
            self.announce(time, events);
        }
        match &mut self.unsent {
            Some(unsent) => unsent.push(fact),
            None => events.push(Event::fact(time, self.id, fact)),
        }
    }

    /// It became another program. `name` stands in for a command that can no longer be read.
    pub fn restart(&mut self, time: Nanos, name: String, events: &mut Vec<Event>) {
        let was_announced = self.is_announced();
        *self = Self { awaits_command: true, ..Self::new(self.id, self.parent, vec![name]) };
        self.read_command(time, events);
        if was_announced {
            events.push(Event::fact(time, self.id, Fact::Exec));
            self.announce(time, events);
        }
    }

    pub fn read_command(&mut self, time: Nanos, events: &mut Vec<Event>) {
        let command = if self.awaits_command { process::command(self.id.pid()) } else { return };
        if !command.is_empty() {
            (self.command, self.awaits_command) = (command, false);
            if self.is_announced() {
                events.push(Event::fact(time, self.id, self.identity()));
            }
        }
    }

    fn identity(&self) -> Fact {
        Fact::Process { parent: self.parent, command: self.command.clone() }
    }

    /// Probes what it has mapped since the last scan. `late` says that it has been running unseen.
    pub fn scan(
        &mut self,
        time: Nanos,
        late: bool,
        coverage: Coverage,
        attachments: &mut Attachments,
        events: &mut Vec<Event>,
    ) {
        self.scanned = monotonic();
        let pid = self.id.pid();
        let mapped = host::mapped_files(pid, |path| library_at(path).is_some());
        let mapped: Vec<_> =
            mapped.into_iter().filter_map(|file| Some((library_at(&file.path)?, file))).collect();
        let allocates = mapped.iter().any(|(library, _)| library.allocates());
        // Many a program links to CUDA and never calls it.
        if mapped.iter().any(|(library, _)| library.is_framework()) {
            self.announce(time, events);
        }
        for (library, file) in mapped {
            let is_wanted = match library {
                Library::Loader => coverage.hold,
                Library::Python => allocates || !coverage.whole_node,
                _ => true,
            };
            if is_wanted {
                for fact in self.probe(library, &file, late, coverage, attachments) {
                    self.tell(time, fact, events);
                }
            }
        }
    }

    fn probe(
        &mut self,
        library: Library,
        mapped: &MappedFile,
        late: bool,
        coverage: Coverage,
        attachments: &mut Attachments,
    ) -> Vec<Fact> {
        let path = &mapped.path;
        let note = |text| Fact::Note { text };
        let pid = self.id.pid();
        let mut attempt = || {
            let file = mapped.open()?;
            let version = FileVersion::of(&file)?;
            if self.files.contains(&version) {
                return anyhow::Ok(Vec::new());
            }
            self.files.push(version);
            let (plan, is_new) = attachments.attach(
                file,
                version,
                library,
                (!coverage.whole_node).then_some(pid),
            )?;
            log::debug!(
                "process {pid}: {} probes on {path}{}",
                plan.sites.len(),
                if is_new { "" } else { " already" }
            );

            let mut facts = Vec::new();
            if !plan.skipped.is_empty() {
                let names = plan.skipped.join(", ");
                facts.push(note(format!("Not traced in {path}: {names}. They need return probes, which are unsafe or turned off here.")));
            }
            if library.allocates() && plan.sites.is_empty() && plan.skipped.is_empty() {
                facts.push(note(format!(
                    "{path} has none of the functions that memprof probes; it may be stripped."
                )));
            } else if library.allocates() {
                self.decoder.library_probed(library, late);
                self.libraries.insert(library);
                facts.push(Fact::Library { library, path: path.clone(), late });
            }
            Ok(facts)
        };
        attempt().unwrap_or_else(|error| {
            log::debug!("process {pid}: {path}: {error:#}");
            let is_still_mapped = !host::mapped_files(pid, |known| known == path).is_empty();
            let text = format!(
                "Cannot probe {path}: {}. What it allocates is not traced.",
                error.root_cause()
            );
            Vec::from_iter((is_still_mapped && library.allocates()).then(|| note(text)))
        })
    }

    /// Decodes one of its records into `events`.
    pub fn hear(&mut self, time: Nanos, record: &Record, events: &mut Vec<Event>) {
        let header = record.header();
        let Some(probe) = PROBES.get(usize::from(header.cookie.probe())) else { return };
        let attachment = header.cookie.attachment();
        if *self.attachments.entry(header.address).or_insert(attachment) != attachment {
            return;
        }
        if probe.library.allocates() {
            self.announce(time, events);
        } else if !self.is_announced() {
            return;
        }

        let start = events.len();
        let (process, thread) = (self.id, header.thread);
        self.decoder.decode(record, &mut |kind| events.push(Event { time, process, thread, kind }));

        // The driver reads the environment when it starts, so a call counts only once it has ended.
        let has_started_gpu = || {
            probe.action == Action::Hook(Hook::Init)
                || events[start..].iter().any(|event| match event.kind {
                    EventKind::Alloc { device, .. } | EventKind::Free { device, .. } => {
                        device != Device::Cpu
                    }
                    ref kind => matches!(kind, EventKind::Call { .. }),
                })
        };
        if !self.knows_visibility && has_started_gpu() {
            self.knows_visibility = true;
            let is_amd = probe.library == Library::Hip
                || (probe.library.is_framework() && self.libraries.contains(&Library::Hip));
            if let Some(visibility) =
                visibility::read(process.pid(), if is_amd { Vendor::Amd } else { Vendor::Nvidia })
            {
                events.insert(start, Event::fact(time, process, Fact::Visibility(visibility)));
            }
        }
    }

    /// After a new library, an address may be another probe's.
    pub fn forget_addresses(&mut self) {
        self.attachments.clear();
    }
}
