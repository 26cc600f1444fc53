//! One traced process, and how its records become events.

use std::time::Duration;

use super::image::ProcessImage;
use crate::capture::clock::monotonic;
use crate::capture::collector::heap_triggers::RecentWalks;
use crate::capture::collector::probes::{Action, Hook, Probe};
use crate::capture::collector::process_info::PendingProcessInfo;
use crate::capture::collector::record::Record;
use crate::capture::collector::stacks::SharedStacks;
use crate::capture::visibility;
use crate::host::FileVersion;
use crate::host::job_timeout::{self, JobResource};
use crate::model::{
    Device, DriverChange, Event, EventKind, Fact, Gap, IN_COLLECTION, Library, Nanos, ProcessId,
    Vendor,
};

const NOT_PRELOADED: &str = "memprof's library did not load here, as in a container or after LD_PRELOAD is cleared. \
    eBPF probes stand in, but attach a moment late, so the first allocations may be missing.";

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

    /// Sends the notes on stacks, and on those of the `rewritten` files that the process uses.
    pub fn emit_notes(&mut self, time: Nanos, rewritten: &[FileVersion], events: &mut Vec<Event>) {
        let changed = rewritten.iter().filter_map(|version| self.image.files.get(version));
        for path in changed.filter(|_| self.info.is_announced()) {
            let note = Gap::ProbesDetached
                .note(&format!(" from {path}, whose size or modification time changed."));
            events.push(Event::fact(time, ProcessId::NODE, note));
        }
        for text in self.image.stacks.take_notes() {
            self.info.emit(time, Fact::Note { text }, events);
        }
    }

    /// The preloaded library would have reported by now.
    pub fn note_missing_library(&mut self, time: Nanos, events: &mut Vec<Event>) {
        if std::mem::take(&mut self.image.is_library_overdue) {
            self.info.emit(time, Fact::Note { text: NOT_PRELOADED.into() }, events);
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
        if self.image.is_library_overdue && probe.library.allocates() {
            self.note_missing_library(time, events);
        }
        let (header, image) = (record.header(), &mut self.image);
        let attachment = header.cookie.attachment();
        let is_sent_once = matches!(
            record,
            Record::PythonCode(_) | Record::PythonLineTable { .. } | Record::PythonStack(_)
        );
        if !is_sent_once
            && attachment != 0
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
        let is_emptying = matches!(probe.action, Action::Hook(Hook::EmptyCache { .. }));
        let is_late = attachment == 0 && image.hooks().is_some_and(|it| it.is_late);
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
                    // Segments that are unmapped through a pointer from before the hooks go unseen.
                    EventKind::Fact(_) if is_emptying && is_late => pools.on_events_lost(),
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
