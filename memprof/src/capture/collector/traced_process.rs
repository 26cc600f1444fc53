//! One traced process: probes its libraries, and turns their records into events.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::attachments::Attachments;
use super::decode::Decoder;
use super::heap_triggers::RecentWalks;
use super::kernel::Record;
use super::probes::{Action, Hook, Probe};
use super::process_info::PendingProcessInfo;
use super::stacks::{SharedStacks, StackTracker};
use super::torch_settings::{ProbeTiming, TorchSettings};
use crate::allocator::torch;
use crate::capture::clock::monotonic;
use crate::capture::libraries::library_at;
use crate::capture::pools::{PoolMonitor, PriorActivity};
use crate::capture::{Clock, visibility};
use crate::cpython::Runtime;
use crate::host::job_timeout::{self, JobResource, TimedOut};
use crate::host::{self, FileVersion, JobFile, Mapping, process};
use crate::model::{
    Device, DriverChange, Event, EventKind, Fact, Gap, IN_COLLECTION, Level, Library, Nanos,
    ProcessId, UNTRACED_ALLOCATIONS, Vendor,
};

/// A library that is probed this long after it was mapped has probably been called by then.
pub const MAX_PROBE_DELAY: Nanos = 2_000_000_000;

/// The settings that decide which libraries are probed, and for which processes.
#[derive(Clone, Copy)]
pub struct TraceScope {
    pub whole_node: bool,
    pub hold: bool,
    pub level: Level,
    pub clock: Clock,
}

pub struct TracedProcess {
    pub id: ProcessId,
    pub info: PendingProcessInfo,
    pub main_thread_exited: bool,
    /// A read timed out, so a scan is due once it has returned.
    pub needs_scan: bool,
    /// A gap has been recorded for its late probes.
    pub was_probed_late: bool,
    pub walks: RecentWalks,
    pub image: ProcessImage,
}

/// The state that an exec replaces.
pub struct ProcessImage {
    pub decoder: Decoder,
    pub stacks: StackTracker,
    /// `None` until the process loads a framework.
    pub pools: Option<PoolMonitor>,
    /// When the mappings were last read.
    pub scanned: u64,
    /// The files that have been probed, with their paths.
    pub files: FxHashMap<FileVersion, String>,
    libraries: BTreeSet<Library>,
    has_read_visibility: bool,
    torch_settings: TorchSettings,
    /// PyTorch's memory limits have been read since the job last set one.
    has_read_limits: bool,
    /// The first attachment seen at each address. Containers of one image show one inode as
    /// several files, and each of those then reports every hit.
    attachments: FxHashMap<u64, u32>,
}

impl ProcessImage {
    pub fn new(id: ProcessId) -> Self {
        let (decoder, scanned, files, libraries, has_read_visibility, attachments) =
            Default::default();
        Self {
            stacks: StackTracker::new(id),
            pools: None,
            torch_settings: TorchSettings::default(),
            has_read_limits: false,
            decoder,
            scanned,
            files,
            libraries,
            has_read_visibility,
            attachments,
        }
    }

    /// Whether a library that allocates has been probed.
    pub fn allocates(&self) -> bool {
        !self.libraries.is_empty()
    }

    pub fn has_torch(&self) -> bool {
        self.libraries.contains(&Library::Torch)
    }

    /// Whether a framework's pool on a GPU has been read.
    pub fn has_gpu_pool(&self) -> bool {
        self.pools.as_ref().is_some_and(PoolMonitor::has_gpu_pool)
    }

    /// What must precede the events that one of PyTorch's records was `decoded` to: the version,
    /// the settings and the limits, where they are new.
    fn torch_facts(
        &mut self,
        pid: u32,
        record: &Record,
        action: Action,
        decoded: &[Event],
    ) -> Vec<EventKind> {
        let uses_pool = matches!(
            decoded.last().map(|event| &event.kind),
            Some(
                EventKind::Alloc { totals: Some(_), .. }
                    | EventKind::OutOfMemory { totals: Some(_), .. }
            )
        );
        let sets_limit = action == Action::Hook(Hook::SetMemoryFraction);
        let settings = match record {
            Record::String(argument) => {
                self.torch_settings.on_parse(argument, pid, self.stacks.files())
            }
            _ if uses_pool && !self.torch_settings.has_started() => {
                self.torch_settings.start(pid, self.stacks.files())
            }
            _ => Vec::new(),
        };
        let mut facts: Vec<_> = settings.into_iter().map(|it| Fact::from(it).into()).collect();
        if uses_pool && !std::mem::replace(&mut self.has_read_limits, true) {
            facts.extend(self.pools.iter_mut().flat_map(PoolMonitor::poll_limits));
        }
        self.has_read_limits &= !sets_limit;
        facts
    }
}

impl TracedProcess {
    pub fn new(id: ProcessId, parent: Option<u32>, command: Vec<String>) -> Self {
        Self {
            id,
            info: PendingProcessInfo::new(id, parent, command),
            main_thread_exited: false,
            needs_scan: false,
            was_probed_late: false,
            walks: RecentWalks::default(),
            image: ProcessImage::new(id),
        }
    }

    /// Probes the files mapped since the last scan. `late` means that the process has run untraced.
    pub fn scan(
        &mut self,
        time: Nanos,
        late: bool,
        scope: TraceScope,
        attachments: &mut Attachments,
        events: &mut Vec<Event>,
    ) {
        self.image.scanned = monotonic();
        // After a new library, an address may be another probe's.
        self.image.attachments.clear();
        self.image.stacks.refresh_files();
        let libraries = self.libraries();
        // Only a framework announces the process: many programs link to CUDA and never call it.
        if libraries.iter().any(|(library, _)| library.is_framework()) {
            self.info.announce(time, events);
            let prior = if late { PriorActivity::Untraced } else { PriorActivity::Traced };
            self.image.pools.get_or_insert_with(|| PoolMonitor::new(self.id, scope.level, prior));
        }
        let allocates = libraries.iter().any(|(library, _)| library.allocates());
        for (library, mapping) in libraries {
            let is_wanted = match library {
                Library::Loader => scope.hold,
                Library::Python => allocates || !scope.whole_node,
                _ => true,
            };
            let probed = if is_wanted {
                self.probe(library, &mapping, time, late, scope, attachments)
            } else {
                continue;
            };
            let facts = probed.unwrap_or_else(|error| {
                log::debug!("process {}: {}: {error:#}", mapping.pid, mapping.path);
                let is_gone =
                    || host::mappings(mapping.pid, |path| path == mapping.path).is_empty();
                if error.is::<TimedOut>() || is_gone() {
                    return Vec::new();
                }
                if library.allocates() {
                    self.info.announce(time, events);
                }
                let cost = match library {
                    Library::Python => "Allocations have no Python stacks",
                    _ if torch::is_in_library(&mapping.path) => {
                        "Calls of empty_cache() are not traced"
                    }
                    Library::TorchOperators => "Ranges and backward passes are not traced",
                    Library::Loader => {
                        "The first allocations of a library that is loaded later may be missing"
                    }
                    _ => UNTRACED_ALLOCATIONS,
                };
                vec![note(format!(
                    "Cannot probe {}: {}. {cost}.",
                    mapping.path,
                    error.root_cause()
                ))]
            });
            facts.into_iter().for_each(|fact| self.info.emit(time, fact, events));
        }
    }

    /// The recognized libraries, each with its first mapping. The interpreter comes first, so that
    /// no allocation lacks its stack.
    fn libraries(&mut self) -> Vec<(Library, Mapping)> {
        let mut mappings = host::mappings(self.id.pid(), |_| true);
        mappings
            .iter()
            .filter(|mapping| mapping.is_code)
            .for_each(|code| self.image.stacks.map_code(code.clone()));
        let is_torch = |it: &&Mapping| library_at(&it.path) == Some(Library::Torch);
        self.image.torch_settings.set_libraries(mappings.iter().filter(is_torch));
        host::keep_first_of_each_file(&mut mappings);
        let mut libraries: Vec<_> = mappings
            .iter()
            .filter_map(|file| Some((library_at(&file.path)?, file.clone())))
            .collect();

        // A program of any name may have an interpreter linked into it.
        let has =
            |wanted: fn(Library) -> bool| libraries.iter().any(|&(library, _)| wanted(library));
        if has(Library::allocates) && !has(|library| library == Library::Python) {
            let executable = process::executable(self.id.pid());
            libraries.extend(
                mappings
                    .into_iter()
                    .find(|file| Some(&file.path) == executable.as_ref())
                    .map(|file| (Library::Python, file)),
            );
        }
        libraries.sort_by_key(|&(library, _)| library != Library::Python);
        libraries
    }

    fn probe(
        &mut self,
        library: Library,
        mapping: &Mapping,
        mapped: Nanos,
        late: bool,
        scope: TraceScope,
        attachments: &mut Attachments,
    ) -> Result<Vec<Fact>> {
        let (pid, path, image) = (mapping.pid, &mapping.path, &mut self.image);
        let (owned, files) = (mapping.clone(), image.stacks.files());
        let known: Vec<_> = image.files.keys().copied().collect();
        let open = move || {
            let file = owned.open(files.as_deref())?;
            let version = FileVersion::of(&file)?;
            anyhow::Ok((!known.contains(&version)).then(|| (JobFile::from(file), version)))
        };
        let Some((file, version)) = job_timeout::call(pid, JobResource::Process, open)?? else {
            return Ok(Vec::new());
        };
        let (owner, activity) =
            ((!scope.whole_node).then_some(pid), attachments.programs.activity.clone());
        let was_attached = attachments.is_attached(version, owner);
        let plan = attachments.attach(pid, file, version, library, owner);
        if !plan.as_ref().is_err_and(|error| error.is::<TimedOut>()) {
            image.files.insert(version, path.clone());
        }
        let plan = plan?;
        let has_run_on = if scope.hold {
            activity.is_overdue()
        } else {
            scope.clock.now().saturating_sub(mapped) > MAX_PROBE_DELAY
        };
        let late = late || has_run_on && !was_attached;
        log::debug!("process {pid}: {} probes on {path}", plan.points.len());

        if plan.has_settings_parser() {
            image.torch_settings.on_parser_probed(match (late, scope.hold) {
                (true, _) => ProbeTiming::Late,
                (false, true) => ProbeTiming::Held,
                (false, false) => ProbeTiming::Prompt,
            });
        }
        let mut facts = Vec::new();
        // No allocation is reported from this file, so libc10 stands for it.
        if torch::is_in_library(path) {
            return Ok(facts);
        }
        if !plan.skipped.is_empty() {
            let names = plan.skipped.join(", ");
            facts.push(note(format!("Not traced in {path}: {names}. They need return probes, which are unsafe or turned off here.")));
        }
        if library.allocates() && plan.points.is_empty() && plan.skipped.is_empty() {
            facts.push(note(format!(
                "{path} has none of the functions that memprof probes; it may be stripped."
            )));
        } else if library.allocates() {
            image.decoder.library_probed(library, late);
            image.libraries.insert(library);
            facts.push(Fact::Library { library, path: path.clone(), late });
        }
        if let Some(build) = plan.interpreter.clone().filter(|_| !image.stacks.has_interpreter()) {
            match build.and_then(|build| {
                if !host::mappings(pid, |path| path.contains("/ld-musl")).is_empty() {
                    return Err("a thread's state is found through glibc, and this is musl".into());
                }
                let flag = Runtime::new(build, mapping.load_address()).collecting_flag();
                attachments.programs.register_interpreter(pid, build.layout, flag).map(|()| build)
            }) {
                Ok(build) => image.stacks.set_interpreter(build, mapping),
                Err(reason) => facts.push(note(format!("No Python stacks from {path}: {reason}."))),
            }
        }
        Ok(facts)
    }

    /// Sends the notes on stacks, and on those of the `rewritten` files that the process uses.
    pub fn emit_notes(&mut self, time: Nanos, rewritten: &[FileVersion], events: &mut Vec<Event>) {
        let changed = rewritten.iter().filter_map(|version| self.image.files.get(version));
        for path in changed.filter(|_| self.info.is_announced()) {
            let note = Gap::ProbesDetached
                .note(&format!(" from {path}, whose size or modification time changed."));
            events.push(Event::fact(time, ProcessId::NODE, note));
        }
        for text in self.image.stacks.take_notes() {
            self.info.emit(time, note(text), events);
        }
    }

    /// Reports PyTorch's settings if a pool has been found, and no allocation has led to them.
    pub fn emit_torch_settings(&mut self, time: Nanos, events: &mut Vec<Event>) {
        let image = &mut self.image;
        if !image.torch_settings.has_started() && image.has_gpu_pool() {
            let facts = image.torch_settings.start(self.id.pid(), image.stacks.files());
            events.extend(facts.into_iter().map(|it| Event::fact(time, self.id, it.into())));
        }
    }

    /// Decodes one of this process's records into `events`.
    pub fn on_record(
        &mut self,
        time: Nanos,
        record: &Record,
        probe: &Probe,
        shared: &mut SharedStacks,
        events: &mut Vec<Event>,
    ) {
        let (header, image) = (record.header(), &mut self.image);
        let attachment = header.cookie.attachment();
        let is_sent_once = matches!(
            record,
            Record::PythonCode(_) | Record::PythonLineTable { .. } | Record::PythonStack(_)
        );
        if !is_sent_once
            && *image.attachments.entry(header.address).or_insert(attachment) != attachment
        {
            return;
        }
        if probe.library.allocates() {
            self.info.announce(time, events);
        } else if !self.info.is_announced() {
            return;
        }

        let (start, process, thread) = (events.len(), self.id, header.thread);
        shared.catalog.user = shared.retires_unused.then_some(process);
        let stack = image.stacks.on_record(record, probe.action, shared, |mark| {
            events.push(Event { time, process, thread, stack: 0, kind: EventKind::Mark(mark) });
        });
        image.decoder.decode(record, probe, &mut |kind| {
            events.push(Event {
                time,
                process,
                thread,
                stack: if kind.has_stack() || stack == IN_COLLECTION { stack } else { 0 },
                kind,
            });
        });
        if probe.library == Library::Torch {
            let facts = image.torch_facts(process.pid(), record, probe.action, &events[start..]);
            if !facts.is_empty() {
                events.splice(
                    start..start,
                    facts.into_iter().map(|it| Event::new(time, process, it)),
                );
            }
        }
        if !image.has_read_visibility && shows_driver_started(probe, &events[start..]) {
            image.has_read_visibility = true;
            let is_amd = probe.library == Library::Hip
                || (probe.library.is_framework() && image.libraries.contains(&Library::Hip));
            let (pid, files) = (process.pid(), image.stacks.files());
            let vendor = if is_amd { Vendor::Amd } else { Vendor::Nvidia };
            let read = move || visibility::read(pid, files.as_deref(), vendor);
            if let Ok(Some(visibility)) = job_timeout::call(pid, JobResource::Process, read) {
                events.insert(start, Event::fact(time, process, Fact::Visibility(visibility)));
            }
        }
        if let Some(pools) = &mut image.pools {
            for event in &events[start..] {
                match &event.kind {
                    EventKind::Driver(
                        DriverChange::Freed { .. } | DriverChange::Unmapped { .. },
                    ) => {
                        pools.on_driver_release(Duration::from_nanos(
                            monotonic().saturating_sub(record.time()),
                        ));
                    }
                    kind if kind.is_out_of_memory() => pools.request_table(),
                    EventKind::Fact(fact) if matches!(**fact, Fact::Ending(_)) => {
                        pools.request_table()
                    }
                    _ => {}
                }
            }
        }
        if !shared.catalog.definitions.is_empty() {
            events.splice(
                start..start,
                shared
                    .catalog
                    .definitions
                    .drain(..)
                    .map(|fact| Event::fact(time, ProcessId::NODE, fact)),
            );
        }
    }
}

/// The driver reads the environment when it starts, so a call counts only once it has ended.
fn shows_driver_started(probe: &Probe, events: &[Event]) -> bool {
    probe.action == Action::Hook(Hook::Init)
        || events.iter().any(|event| match event.kind {
            EventKind::Alloc { device, .. } | EventKind::Free { device, .. } => {
                device != Device::Cpu
            }
            ref kind => matches!(kind, EventKind::Call { .. }),
        })
}

fn note(text: String) -> Fact {
    Fact::Note { text }
}
